"""Moved."""

from pydist.core.geometry.strided_copy import (
    Dim,  # noqa: F401  # SHIM
    Run,  # noqa: F401  # SHIM
    boxes,  # noqa: F401  # SHIM
    chain,  # noqa: F401  # SHIM
    padding_boxes,  # noqa: F401  # SHIM
    piece_rows,  # noqa: F401  # SHIM
    run_of,  # noqa: F401  # SHIM
    window_runs,  # noqa: F401  # SHIM
    without,  # noqa: F401  # SHIM
)
