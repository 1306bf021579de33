"""Moved."""

from pydist.core.geometry.pieces import (
    UNCUT,  # noqa: F401  # SHIM
    Slabs,  # noqa: F401  # SHIM
    Stack,  # noqa: F401  # SHIM
    narrow,  # noqa: F401  # SHIM
)
