"""Stored tensors as read-only views of their files, so that only the bytes in use are read."""

import math
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.checkpoint.formats.checkpoint import StoredTensor
from pydist.checkpoint.storage.local import open_to_read
from pydist.copy.memory import as_array
from pydist.copy.storage import map_file


def mapped_file(path: Path) -> Tensor:
    """A whole file as a read-only tensor of bytes."""
    with open_to_read(path) as file:
        return map_file(file.fileno(), mmap.MAP_PRIVATE)


def view_of_stored(file_bytes: NDArray[np.uint8], tensor: StoredTensor) -> Tensor:
    """A stored tensor as a view of its mapped file."""
    _, offset_bytes, shape, dtype_name = tensor
    dtype = getattr(torch, dtype_name)
    numel = math.prod(shape)
    if not numel:  # `frombuffer` refuses to make an empty tensor.
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(file_bytes, dtype=dtype, count=numel, offset=offset_bytes).view(shape)


def map_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """Views of stored tensors. Writing to one kills the process, so they never reach a user."""
    files = {tensor.file for tensor in stored.values()}
    maps = {file: as_array(mapped_file(Path(file))) for file in files}
    return {name: view_of_stored(maps[tensor.file], tensor) for name, tensor in stored.items()}
