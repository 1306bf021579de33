"""Stored tensors as read-only views of their files, so that only the bytes in use are read."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pydist.core.formats.checkpoint import Stored
from pydist.shell.stores.local import reading
from pydist.tensors.copying.memory import as_array
from pydist.tensors.copying.storage import map_file


def _map(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return as_array(map_file(file.fileno(), mmap.MAP_PRIVATE))


def mapped(stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    """Writing to one of these kills the process, so they never reach a user."""
    maps = {file: _map(Path(file)) for file in {tensor.file for tensor in stored.values()}}
    tensors = {}
    for name, (file, offset, shape, dtype_name) in stored.items():
        dtype, numel = getattr(torch, dtype_name), torch.Size(shape).numel()
        if numel:
            flat = torch.frombuffer(maps[file], dtype=dtype, count=numel, offset=offset)
        tensors[name] = flat.view(shape) if numel else torch.empty(shape, dtype=dtype, device="cpu")
    return tensors
