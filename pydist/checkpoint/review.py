"""Moved."""

from pydist.checkpoint.writers.review import (
    NewModel,  # noqa: F401  # SHIM
    Replacement,  # noqa: F401  # SHIM
    refusing_together,  # noqa: F401  # SHIM
    review_folder,  # noqa: F401  # SHIM
)
from pydist.checkpoint.writers.review import ReviewOutcome as Review  # noqa: F401  # SHIM
