"""Moved."""

from pydist.checkpoint.readers.base import CheckpointReader  # noqa: F401  # SHIM
