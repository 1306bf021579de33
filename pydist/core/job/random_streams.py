"""Moved."""

from pydist.core.job.sampling import (
    StreamSource,  # noqa: F401  # SHIM
    stream_sources,  # noqa: F401  # SHIM
)
