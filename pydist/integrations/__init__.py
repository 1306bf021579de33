"""What pydist knows of other libraries, with one folder for each library.

Only torch is a dependency. Every other library is imported at the moment that it is needed, or
never: a model that the user passes in is often recognised by the names of its classes.

Each folder has a `compat.py`, which lists the private names that pydist uses of that library and
the versions that it is tested with. `compat.py` beside this file is the mechanism that they share,
and says how to add a name. `pydist doctor` checks every list against what is installed.

The folders lie at different heights in the order of imports. `torch` and `deepspeed` import only
`core`, so anything may use them, and the same holds for every `compat.py`. `transformers`, `peft`
and `megatron` build on the binding and the tracer, and serve `weights`. `vllm`, `sglang`, `trl` and
`verl` build on `serving`.
"""
