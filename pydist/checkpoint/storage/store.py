"""Moved."""

from pydist.checkpoint.storage.base import RangeRead as Read  # noqa: F401  # SHIM
from pydist.checkpoint.storage.base import Storage  # noqa: F401  # SHIM
