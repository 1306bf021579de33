"""`use_in_trl`: TRL's online trainers send their weights to vLLM through pydist.

TRL keeps its link to vLLM in a `VLLMGeneration`, and has no place to register another weight sync.
So `sync.py` replaces two methods of that class: the one that starts or reaches vLLM, and the one
that sends the weights. `AsyncGRPOTrainer` has a sync of its own, which `asynchronous.py` replaces.
All that pydist keeps on TRL's objects has a name that begins with `pydist_`.
"""
