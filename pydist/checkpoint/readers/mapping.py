"""Stored tensors as read-only views of their files, so that only the bytes in use are read."""

import mmap
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pydist.checkpoint.formats.checkpoint import Stored
from pydist.checkpoint.storage.local import reading
from pydist.copy.memory import as_array
from pydist.copy.storage import map_file


def mapped_file(path: Path) -> Tensor:
    with reading(path), path.open("rb") as file:
        return map_file(file.fileno(), mmap.MAP_PRIVATE)


def mapped(stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    """Writing to one of these kills the process, so they never reach a user."""
    files = {tensor.file for tensor in stored.values()}
    maps = {file: as_array(mapped_file(Path(file))) for file in files}
    tensors = {}
    for name, (file, offset, shape, dtype_name) in stored.items():
        dtype, numel = getattr(torch, dtype_name), torch.Size(shape).numel()
        if numel:
            flat = torch.frombuffer(maps[file], dtype=dtype, count=numel, offset=offset)
        tensors[name] = flat.view(shape) if numel else torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
