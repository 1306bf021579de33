"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.job.messages import FailureNote as Note  # noqa: F401  # SHIM
from pydist.core.job.messages import PeerLost as Lost  # noqa: F401  # SHIM
from pydist.core.job.messages import Verdict  # noqa: F401  # SHIM
from pydist.core.job.messages import blame  # noqa: F401  # SHIM
