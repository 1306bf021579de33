"""Helpers for modules and tensors that training scripts keep rewriting. They need no group.

    functional.py   Small functions of tensors, for statistics, padding masks and rerankers.
    nested.py       Moves or casts every tensor in a batch of nested containers.
    meta.py         Gives storage to a module that was built on the meta device, and recomputes the
                    buffers that no checkpoint holds.
    rope.py         Rotary position tables.

This package is public, so unlike the others it lists its names here.
"""

from pydist.nn.functional import (
    get_last_valid_indices,
    nanstd,
    reranker_logits,
    reranker_token_ids,
)
from pydist.nn.meta import materialize_buffers, materialize_meta
from pydist.nn.nested import to_device, to_float_dtype
from pydist.nn.rope import rope_frequencies, rope_frequencies_3d

__all__ = [
    "get_last_valid_indices",
    "materialize_buffers",
    "materialize_meta",
    "nanstd",
    "reranker_logits",
    "reranker_token_ids",
    "rope_frequencies",
    "rope_frequencies_3d",
    "to_device",
    "to_float_dtype",
]

# Pickles and `help` then name this package, and not a file that may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
