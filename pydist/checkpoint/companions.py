"""Moved."""

from pydist.checkpoint.writers.aux_files import AuxFiles  # noqa: F401  # SHIM
from pydist.checkpoint.writers.aux_files import aux_files_of as companions_of  # noqa: F401  # SHIM
