"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.geometry.windows import ShardPlacement as Cut  # noqa: F401  # SHIM
from pydist.core.geometry.windows import in_order_applied  # noqa: F401  # SHIM
from pydist.core.geometry.windows import placed_window  # noqa: F401  # SHIM
