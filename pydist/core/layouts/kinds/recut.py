"""Moved."""

from pydist.core.layouts.kinds.traced import SubTensor as Cutting  # noqa: F401  # SHIM
from pydist.core.layouts.kinds.traced import recut as recut  # SHIM
