"""Moved."""

from pydist.checkpoint.readers.chunked_reader import ChunkedReader  # noqa: F401  # SHIM
