"""Helpers for modules and tensors."""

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
