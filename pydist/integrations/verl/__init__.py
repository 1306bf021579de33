"""verl's `checkpoint_engine.backend=pydist`: its actors send their weights to vLLM through pydist.

In verl's terms, the *manager* runs on the driver and starts each update, a *worker* is one rank of
the trainer, and a *replica* is one vLLM server. What verl calls an engine is the trainer's model.
Replicas are *colocated* if they share the workers' GPUs, and sleep while those train.

verl imports `plugin.py` in every process. That has `backend.py` change three of verl's modules, at
the moment that verl imports each.
"""
