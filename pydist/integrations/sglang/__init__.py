"""Makes SGLang an engine that pydist can update. `serving/` explains the terms and the protocol.

A command passes through these files, each of which runs in another process:

    the trainer           client.py     posts the command to /plugin_weight_update
    the TokenizerManager  frontend.py   runs the state machine, and holds new requests back
    each worker           backend.py    pauses its own scheduler, and takes the weights

A LoRA adapter that is sent by itself has its gate in `adapter_requests.py`. In a worker,
`adapter_queue.py` has its requests and `adapter_slots.py` its memory.

In a worker, `receiver.py` is the `Receiver`, and `rebuilding.py` writes the quantised layers that
SGLang cannot load twice. `fence.py` keeps later requests from what older weights have cached, and
`step_in_flight.py` labels the tokens of the step that a pause has interrupted.
SGLang imports `plugin.py` in every process, and that hooks the others in.
`client.py`, `settings.py` and `compat.py` do not import SGLang, so a trainer need not have it.
"""
