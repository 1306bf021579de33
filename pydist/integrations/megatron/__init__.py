"""Megatron: reads the layout of a live megatron-core model.

Terms:

- A *chunk* is one of the modules that make up a rank's model. There are several with a virtual
  pipeline, and Megatron hands out a list even of one.
- *Bridge* is Megatron-Bridge, a separate library that converts Hugging Face checkpoints.

A Megatron model has plain tensors under names of its own, so nothing in a tensor says which part of
which logical tensor it is. The user gives the Hugging Face model, and `layout` goes one of two
ways. If pydist has a table for the model's family, `module` reads the parallel sizes and settings
off the live model, and they make a `MegatronLayout`. Otherwise `bridge` runs Bridge's conversion
under the tracer. Either way, a setting that would make the two models compute different functions
is refused.

Bridge also has a LoRA of its own. `lora` reads and merges it, and `adapter` gives its factors the
names and the shapes that peft would.

The refusal of weights that `overlap_param_gather` has left stale runs on every bind, and so is in
`weights/binding/liveness.py`.
"""
