"""Loads a rank's share of a checkpoint. The files are mapped, so only its own bytes are read."""

import mmap
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pydist.core import dtypes
from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import Stored
from pydist.core.layouts.layout import Layout
from pydist.shell.checkpoints.folder import PathLike, locate, read_folder
from pydist.shell.group.identity import get_global_rank
from pydist.tensors.copying.memory import DTYPES
from pydist.tensors.running.unsharded import fill_from_whole
from pydist.tensors.weights.binding import Weights


def mapped(stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    maps, tensors = {}, {}
    for name, (path, offset, shape, dtype_name) in stored.items():
        if path not in maps:
            with open(path, "rb") as file:
                maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        dtype, numel = DTYPES[dtypes.CODES[dtype_name]], torch.Size(shape).numel()
        if numel:
            flat = torch.frombuffer(maps[path], dtype=dtype, count=numel, offset=offset)
        tensors[name] = flat.view(shape) if numel else torch.empty(shape, dtype=dtype, device="cpu")
    return tensors


def load_checkpoint(
    path: PathLike,
    layout: Layout,
    *,
    rank: int | None = None,
    into: Weights | None = None,
    only: str | Iterable[str] | None = None,
    progress: bool = False,
) -> Mapping[str, Tensor]:
    """A rank's tensors from a safetensors folder or a hub name, in the layout's dtypes.

    Not collective. `rank` defaults to the layout's only rank, or else to this process's. The
    values go `into` existing weights, or into new flat buffers on the CPU; they never refer to
    the files. `only` selects logical tensors by pattern.
    """
    _, stored = read_folder(locate(path))
    if stored is None:
        raise PydistError(f"{path} has no safetensors file")
    if rank is None:
        rank = layout.ranks[0] if len(layout.ranks) == 1 else get_global_rank()
    try:
        return fill_from_whole(mapped(stored), layout, rank, into, only=only, progress=progress)
    except PydistError as error:
        raise PydistError(f"loading {path}: {error}") from None
