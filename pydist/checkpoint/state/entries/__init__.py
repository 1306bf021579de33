"""What saving and loading must know of each kind of entry in a training state.

These modules work on one rank's live objects. None of them opens a file or talks to another rank.

- `kinds` tells whether an entry is a module, an optimizer, a generator, an object or a value.
- `optimizers` finds, reads and writes each parameter's state, in torch's optimizers and Megatron's.
- `generators` gets and sets random generators, and seeds new ones.
- `loaders` recognises the data loaders whose state fits only the ranks that saved it.
- `state_dicts` fills the tensors of a plain value in place.

A stateful object that is right in any layout needs nothing here: `state_dict` and
`load_state_dict` are enough.
"""
