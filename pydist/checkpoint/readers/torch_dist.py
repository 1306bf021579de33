"""Moved."""

from pydist.checkpoint.readers.megatron import (
    MOMENT,  # noqa: F401  # SHIM
    unstacked,  # noqa: F401  # SHIM
)
from pydist.checkpoint.readers.megatron import MegatronReader as TorchDist  # noqa: F401  # SHIM
