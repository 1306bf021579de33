"""The decisions of an update, for the trainer and for the engine. Nothing here does I/O.

An update sends each engine four commands: status, pause, write and commit. A join comes before the
pause if there is no connection, and so does a stage with `delta`. A release follows a failure.
`commands.py` has the messages. `coordinator.py` decides which one the trainer sends next, and
`machine.py` what an engine does with it. `unused.py` and `calibration.py` judge whether a trainer's
weights are fit for an engine at all.

Why an engine can be paused, and by whom:

1. A trainer is updating it. `Coordinator._transfer` sends the pause, so that no request sees a
   mixture of old and new weights. The state is "draining" until running requests have ended, then
   "paused", then "written". The commit resumes the engine, and so does a release before any write.
2. A trainer died, or its commit or release was lost. The state stays one of those three. Nothing
   times out: the next update, by any trainer, takes the pause over and ends it.
3. A write failed midway, or was never committed. The state is "torn". The engine rejects requests
   until an update succeeds, and its user cannot resume it.
4. Its user has paused it or put it to sleep, by the engine's own routes. The state is "serving",
   since that pause is not pydist's. An update sets it aside, and puts it back when it ends.

`pydist doctor URL` prints the state in the first three cases. The code that actually stops an
engine is its `Scheduler`: `integrations/vllm/scheduler.py` or `integrations/sglang/frontend.py`.
"""
