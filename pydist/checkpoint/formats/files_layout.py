"""Moved."""

from pydist.checkpoint.formats.batches import partly_held  # noqa: F401  # SHIM
