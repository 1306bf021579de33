"""Finds a layout's local tensors among a user's weights, and checks that they are safe to use.

Terms:

- *Weights* are what the user passes in: a module, or a mapping from names to tensors. An *entry* is
  an item of that mapping, or of the module's `state_dict()`. `entries` lists them, with views in
  place of the weights that ZeRO-3 and FSDP1 keep as flat shards.
- To *bind* is to look up the entry for each local tensor of a layout, and to check it.
- A *side* is "source" or "destination". It is what errors call the weights.
- An *alias* is a second name of a tied tensor. A *twin* is an alias that has storage of its own,
  though the layout ties it.
- The *extras* are the entries for which the layout has no place.

A plan knows names, shapes and dtypes, but no addresses, because a trainer may give a parameter
other storage between any two steps. So every run binds afresh. `binding` does that, and gives
`BoundTensors`, whose `memory` is what the copies read and write. `specs` checks each tensor against
the layout, and makes a repeated check of tens of thousands of tensors cheap.

A tensor can fit the layout and still not be the weight. `liveness` refuses placeholders, and copies
that are older than their trainer's values. `finite` finds NaNs and infinities. `lease` keeps the
tensors in place, and watches them, while a run goes on in the background. `modules` sees through
wrappers such as DistributedDataParallel, and tells buffers from parameters. `stages` takes a list
of pipeline stages as one module.
"""
