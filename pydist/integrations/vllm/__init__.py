"""Makes vLLM an engine that pydist can update. `serving/` explains the terms and the protocol.

A command passes through these files, each of which runs in another process:

    the trainer     client.py      posts the command, or calls an `LLM` in its own process
    the API server  route.py       checks the key, and passes the command to every core
    each core       scheduler.py   runs the state machine, and pauses and resumes vLLM's scheduler
    each worker     backend.py     joins the trainer's connection, and takes the weights

In a core, `requests.py` drains, aborts and refuses requests, `fence.py` keeps later requests from
what older weights have cached, `connectors.py` says where that cannot be done, and `timers.py`
wakes a paused core. `dispatch.py` has the function that it sends to its workers. In the trainer,
`llm_gate.py` has an `LLM`'s other callers wait for an update.

A LoRA adapter that is sent by itself has a file in each process: `adapter_listing.py` in the API
server, `adapter_requests.py` in a core, and `adapter_slots.py` in a worker.

`load_format.py` and `starting.py` start an engine on a published version.

In a worker, `receiver.py` is the `Receiver`, and `reloading.py` has the ways to write a model that
kernels have repacked. vLLM imports `plugin.py` in every process, and that puts the others in place.
`client.py`, `settings.py` and `compat.py` do not import vLLM, so a trainer need not have it.
"""
