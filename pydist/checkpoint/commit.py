"""Moved."""

from pydist.checkpoint.formats.file_names import shard_name  # noqa: F401  # SHIM
from pydist.checkpoint.formats.file_names import weight_map_of as homes_of  # noqa: F401  # SHIM
from pydist.checkpoint.writers.commit import small_files  # noqa: F401  # SHIM
