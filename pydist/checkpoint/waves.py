"""Moved."""

from pydist.checkpoint.writers.schedule import WriteSchedule as Waves  # noqa: F401  # SHIM
from pydist.checkpoint.writers.schedule import slices_in  # noqa: F401  # SHIM
