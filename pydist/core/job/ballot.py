"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.job.messages import Ballot  # noqa: F401  # SHIM
from pydist.core.job.messages import Votes  # noqa: F401  # SHIM
from pydist.core.job.messages import partners  # noqa: F401  # SHIM
