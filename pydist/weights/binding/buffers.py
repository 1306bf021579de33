"""Moved."""

from pydist.weights.binding.finite import looks_like_a_mask as looks_like_a_mask  # SHIM
from pydist.weights.binding.modules import buffer_names as buffer_names  # SHIM
