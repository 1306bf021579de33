"""Moved."""

from pydist.checkpoint.writers.folder import folder_to_save  # noqa: F401  # SHIM
from pydist.checkpoint.writers.folder import shared_temp_dir as shared_draft  # noqa: F401  # SHIM
from pydist.checkpoint.writers.shards import (
    MAX_FILE_BYTES,  # noqa: F401  # SHIM
    write_shards,  # noqa: F401  # SHIM
)
from pydist.checkpoint.writers.shards import WriteJob as Job  # noqa: F401  # SHIM
from pydist.checkpoint.writers.shards import WrittenShards as Shards  # noqa: F401  # SHIM
