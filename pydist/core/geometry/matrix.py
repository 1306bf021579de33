"""Moved."""

from pydist.core.values import (
    FrozenMatrix,  # noqa: F401  # SHIM
    Matrix,  # noqa: F401  # SHIM
)
