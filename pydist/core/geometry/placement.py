"""Moved."""

from pydist.core.geometry.windows import (
    Cut,  # noqa: F401  # SHIM
    in_order_applied,  # noqa: F401  # SHIM
    placed_window,  # noqa: F401  # SHIM
)
