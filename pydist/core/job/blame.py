"""Moved."""

from pydist.core.job.messages import (
    Lost,  # noqa: F401  # SHIM
    Note,  # noqa: F401  # SHIM
    Verdict,  # noqa: F401  # SHIM
    blame,  # noqa: F401  # SHIM
)
