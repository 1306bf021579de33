"""The decisions of an update, for the trainer and for the engine. Nothing here does I/O.

An update sends each engine three commands: status, pause and write. The engine then commits by
itself, unless it is in lockstep with others, and so waits for a commit. A join comes before the
pause if there is no connection, and so does a stage with `delta`. A release follows a failure.

    commands.py      The messages.
    machine.py       What an engine does with each, and `scheduler.py` the controls that it needs.
    coordinator.py   What a trainer can ask for: add, standings, verify and update.
    rollout.py       The order in which one update pauses engines, and what follows a failure.
    roster.py        What the trainer knows of its engines, and which of them share a connection.
    unused.py        With `calibration.py`: whether a trainer's weights are fit for an engine.

Why an engine can be paused, and by whom:

1. A trainer is updating it, so that no request sees a mixture of old and new weights. The state is
   "draining" until running requests have ended, then "paused", then "written". The commit resumes
   the engine, and so does a release.
2. A trainer has died, or its commit or release was lost. The state stays one of those three until
   the pause's lease runs out. The engine then serves the weights that it has, which are whole.
3. A write failed midway. The state is "torn". The engine rejects requests until an update succeeds,
   and its user cannot resume it.
4. Its user has paused it or put it to sleep, by the engine's own routes. The state is "serving",
   since that pause is not pydist's. An update sets it aside, and puts it back when it ends.

`pydist doctor URL` tells these cases apart. The code that actually stops an engine is its
`Scheduler`: `integrations/vllm/scheduler.py` or `integrations/sglang/frontend.py`.
"""
