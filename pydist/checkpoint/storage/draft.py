"""Moved."""

from pydist.checkpoint.writers.temp_dir import TempDir as Draft  # noqa: F401  # SHIM
