"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.geometry.pieces import UNCUT  # noqa: F401  # SHIM
from pydist.core.geometry.pieces import Slabs  # noqa: F401  # SHIM
from pydist.core.geometry.pieces import ChunkedPieces as Stack  # noqa: F401  # SHIM
from pydist.core.geometry.pieces import narrow_boxes as narrow  # noqa: F401  # SHIM
