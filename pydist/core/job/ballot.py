"""Moved."""

from pydist.core.job.messages import (
    Ballot,  # noqa: F401  # SHIM
    Votes,  # noqa: F401  # SHIM
    partners,  # noqa: F401  # SHIM
)
