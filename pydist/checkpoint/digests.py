"""Moved."""

from pydist.checkpoint.readers.digests import checked_tensors  # noqa: F401  # SHIM
