"""torch: the parts of it that pydist reads beyond plain tensors and modules.

- `dtensor` turns a DTensor's placements into plain data, and gives its local tensor.
- `fsdp` recognises FSDP1's placeholders, and finds the whole copies that FSDP2 has gathered.
- `shard_views` stand for weights that are kept as flat shards, and `fsdp1` makes those of FSDP1's.
- `wrapped` finds the weight inside one of torchao's wrappers.
- `own_settings` gives one thread a default dtype and a random generator of its own.
- `compat` lists torch's private names that any part of pydist uses.

These modules import nothing of pydist but `core` and the smallest helpers, so every part that
handles tensors may use them.
"""
