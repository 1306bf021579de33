"""Moved."""

from pydist.checkpoint.storage.lookup import (
    local_path,  # noqa: F401  # SHIM
    locate,  # noqa: F401  # SHIM
)
