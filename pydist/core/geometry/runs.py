"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.geometry.strided_copy import StridedCopy as Run  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import strided_copy as run_of  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import boxes_of_copy as boxes  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import chain  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import without  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import piece_rows  # noqa: F401  # SHIM
from pydist.core.geometry.strided_copy import window_copies as window_runs  # noqa: F401  # SHIM
