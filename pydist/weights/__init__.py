"""Takes a user's model in: finds its layout, and gives its tensors for each step.

Terms:

- *Weights* are what the user passes in: a module, a list of pipeline stages or of Megatron's
  chunks, or a mapping from names to tensors.
- A *live* tensor is one that the model has in memory. A *logical* tensor is a whole tensor under
  the name that a checkpoint has for it. A layout says which parts of which logical tensors are in
  each rank's live ones.
- *Replicas* are parts of a logical tensor that the layout says several ranks hold alike.

`sharded_model` is the door. Serving, publishing and saving each make a `ShardedModel`, and so
accept and refuse the same models. `heads` finds a model that is held beside a skipped head. The
layout comes from `discovery`, which has three sources:

1. DTensors know their own placements. `describing` turns each rank's tensors into plain data, and
   asks transformers how it would store them. So do the flat shards of ZeRO-3 and FSDP1.
   `split_parameters` adds what `state_dict` hooks make of a fused parameter.
2. A Megatron model knows its parallel sizes, which `integrations/megatron` reads.
3. Any other model, such as an engine's, has a loader, which `tracing` watches.

A layout that the user gives instead is held against what the tensors know of themselves, by
`placements`. Then, at each step, `binding` finds and checks the live tensors, and `replicas`
compares what the ranks ought to hold alike.

`binding` and `tracing` know of no collectives. The integrations of transformers, peft and Megatron
build on those two, and the modules at this level build on those integrations.
"""
