"""Moved."""

from pydist.checkpoint.formats.file_names import (
    CONFIG,  # noqa: F401  # SHIM
    INDEX,  # noqa: F401  # SHIM
)
from pydist.checkpoint.readers.huggingface import (
    read_folder,  # noqa: F401  # SHIM
    read_json,  # noqa: F401  # SHIM
    read_tensors,  # noqa: F401  # SHIM
    weights_file,  # noqa: F401  # SHIM
)
from pydist.checkpoint.storage.base import PathLike  # noqa: F401  # SHIM
from pydist.checkpoint.storage.local import file_names  # noqa: F401  # SHIM
