"""Moved."""

# fmt: off
from pydist.core.geometry.views import SeriesMembers as Members  # noqa: F401  # SHIM
from pydist.core.geometry.views import buffers_spanned  # noqa: F401  # SHIM
from pydist.core.geometry.views import split_series as one_by_one  # noqa: F401  # SHIM
