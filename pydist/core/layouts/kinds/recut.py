"""Moved."""

from pydist.core.layouts.kinds.traced import Cutting as Cutting  # SHIM
from pydist.core.layouts.kinds.traced import recut as recut  # SHIM
