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
    """A rank's tensors from a safetensors checkpoint, reading only its bytes. Not collective.

    Args:
        path: A folder, one safetensors file or a hub name.
        layout: Says how to cut, fuse and cast the stored tensors.
        rank: By default the layout's only rank, or else this process's.
        into: A module or mapping to write in place. By default, new flat buffers on the CPU.
        only: Shell-style patterns of the tensors to load.
        progress: Show a bar.

    Raises:
        PydistError: A file is broken, or a tensor is missing or misshapen. Nothing is written.

    Example:
        >>> layout = pydist.layout_of(weights := {"w": torch.arange(4.0)})
        >>> pydist.save_checkpoint("step-1", layout, weights)
        >>> halves = pydist.TorchLayout(model=layout.model, dp=2, fsdp=True)
        >>> pydist.load_checkpoint("step-1", halves, rank=1)["w"]
        tensor([2., 3.])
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
