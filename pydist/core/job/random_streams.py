"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.job.sampling import StreamSource  # noqa: F401  # SHIM
from pydist.core.job.sampling import stream_sources  # noqa: F401  # SHIM
