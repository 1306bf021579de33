"""What runs in an engine's workers, whichever engine it is.

A `Worker` (`worker.py`) handles the commands that reach one process. It joins the trainer's
connection, on which `EngineSync` (`sync.py`) moves the weights. The trainer's ranks run `sync.py`
too, and `source.py` is what they bring to it.

All that depends on the engine is behind a `Receiver` (`receiver.py`), and `module.py` has the part
of one that vLLM and SGLang share. The engine's *loader* is its own function that puts a
checkpoint's tensors into its weights. After loading, an engine's kernels may *repack* weights into
another form, so an update unpacks them, writes them, and lets the kernels repack them.

- `coverage.py` traces the loader, and proves that an update leaves nothing stale and loses nothing.
- `addresses.py` keeps tensors where CUDA graphs expect them.
- `room.py` says how much staging a GPU has room for.
- `mirrors.py` lets patches apply to weights that are repacked.
- `drafts.py` adds a sync for each draft model. `draft_receiver.py` is the part of a draft's
  receiver that all engines share, `draft_sharing.py` keeps it off the target's weights, and
  `draft_sleeping.py` tells what a sleep has lost.
- `adapter_receiver.py` takes a LoRA adapter into one of the engine's slots. `adapter_slot.py` keeps
  it whole when the engine evicts it, `adapter_experts.py` brings experts' factors into one form,
  and `adapter_base.py` refuses an engine that has another base model than the trainer.
- `quantized/` makes new weights into the form of a quantised checkpoint.
"""
