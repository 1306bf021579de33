"""Moved."""

from pydist.core.geometry.views import (
    Members,  # noqa: F401  # SHIM
    buffers_spanned,  # noqa: F401  # SHIM
    one_by_one,  # noqa: F401  # SHIM
)
