"""Keeps live inference engines, such as vLLM and SGLang, at a trainer's weights.

Terms:

- An *engine* is one server, or one `vllm.LLM`. Its *workers* are the processes that hold its model.
- A *command* is what a trainer tells an engine, and a *status* is the reply. HTTP routes and error
  messages call a command an "order".
- A *connection* joins the trainer's ranks to the workers of some engines. Commands travel by HTTP
  or by a direct call, and only weights travel by a connection.
- A *replica group* is the engines that hold a model alike, and share a connection and a plan.

One update passes through these parts:

    the trainer, on every rank              each engine
    Engines.update
      Coordinator   decides the steps
      Driver        carries them out
        EngineClient ------ commands -----> EngineStateMachine -> Scheduler: pause, resume
        EngineSync <======= weights ======> EngineSync -> Receiver, in each Worker

`protocol/` has the decisions of both sides, with no I/O. Start there: its docstring also says who
can pause an engine, and why one may stay paused. `trainer/` is the left column, and `worker/` is
the bottom row. The files beside this one carry commands (`client`, `http`, `envelope`) and open
connections (`rendezvous`).

A new kind of engine is a folder in `integrations/` with an `EngineClient`, a `Scheduler` and a
`Receiver`, and an entry in `trainer/builtin.py`. `tests/engines/toy.py` is a whole one in a page.
"""
