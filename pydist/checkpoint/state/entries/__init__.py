"""What saving and loading must know of each kind of entry in a training state.

These modules work on one rank's live objects. None of them opens a file or talks to another rank.

- `kinds` tells whether an entry is a module, an optimizer, a generator, an object or a value.
- `wrappers` looks through whatever holds optimizers, down to the parts that have the state.
- `optimizers` finds, reads and writes each parameter's state in those parts, as a `stepped`
  parameter. `megatron_optimizers` and `deepspeed_optimizers` say where those libraries keep it.
- `local_values` stores state that is not cut like its parameter, exactly as one rank has it.
- `generators` gets and sets random generators, and seeds new ones.
- `loaders` recognises the data loaders whose state fits only the ranks that saved it.
- `state_dicts` fills the tensors of a plain value in place.

A stateful object that is right in any layout needs nothing here: `state_dict` and
`load_state_dict` are enough.
"""
