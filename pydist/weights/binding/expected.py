"""Moved."""

from pydist.weights.binding.specs import local_tensor as local_tensor  # noqa: F401  # SHIM
