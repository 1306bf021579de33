"""Moved."""

from pydist.checkpoint.formats.batches import WriteBatch as Load  # noqa: F401  # SHIM
