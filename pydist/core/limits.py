"""Limits far above real use. Input past a limit is refused before any work is spent on it."""

# Of a model.
MAX_LAYERS = 4096
MAX_EXPERTS = 16_384
MAX_HEADS = 4096
MAX_TENSORS = 1 << 21

# Of a job, its layouts and its plans.
MAX_RANKS = 1 << 20
MAX_PIECES = 1 << 22
MAX_BOXES = 1 << 23
MAX_TRANSFERS = 1 << 25
MAX_INTERVALS = 1 << 28

# Of one tensor. With 2^48 elements, a count of bytes still fits an int64 with room to spare.
MAX_DIMS = 12
MAX_NUMEL = 1 << 48

# Of nested values, JSON files and messages between ranks.
MAX_NESTING = 64
MAX_JSON_BYTES = 100_000_000
MAX_MESSAGE_BYTES = 256 << 20

# Of other libraries' pickles. DCP's `.metadata` has about 250 bytes for each chunk of a tensor.
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_GROWTH = 4
"""How many items a pickle may build for each of its bytes, over and above `FREE_PICKLE_ITEMS`."""
FREE_PICKLE_ITEMS = 1 << 20
