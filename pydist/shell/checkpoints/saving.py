"""Saves a layout's weights as a Hugging Face folder: reshard into files, write, commit."""

import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import data_bytes, divide_into_files, saved_model
from pydist.core.formats.files_layout import files_layout, partly_held
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.layout import Layout
from pydist.core.planning.plan import ReshardPlan
from pydist.core.values import as_int
from pydist.shell.checkpoints.commit import commit, drafting, shard_name
from pydist.shell.checkpoints.companions import companions_of
from pydist.shell.checkpoints.file_image import FileImage
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.review import remarks, unsaved_entries
from pydist.shell.group.channel import Channel
from pydist.shell.group.collectives import appears
from pydist.shell.group.groups import TIMEOUT, Group, Timeout, as_timedelta
from pydist.shell.sync.resharder import Resharder
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.weights.binding import Weights

_STEP = "save_checkpoint"
_MOST_WRITERS = 64
_STAGING_BYTES = 64 << 20


def save_checkpoint(
    path: PathLike,
    layout: Layout,
    weights: Weights | None,
    *,
    group: Group | None = None,
    max_file_bytes: int = 2 << 30,
    progress: bool = False,
    timeout: Timeout = TIMEOUT,
    dtype: str | torch.dtype | None = None,
) -> None:
    """Write a sharded safetensors folder that `from_pretrained` opens. Collective.

    A transformers model is saved as by `save_pretrained`. An earlier checkpoint in the folder
    stays whole until the new one is. Warnings come before any file changes, and name what is left
    out, what is deleted, and what config.json contradicts.

    Args:
        path: A folder that all ranks see.
        layout: How the weights lie.
        weights: A module or a mapping of tensors, or None on a rank outside the layout.
        group: By default the default process group.
        max_file_bytes: The size of a file, which is also what a writer holds at a time.
        progress: Show a bar on rank 0.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        dtype: Cast every floating tensor to this, and say so in the config.

    Raises:
        PydistError: The weights do not fit the layout, or the folder cannot take them.
        RankError: Another rank failed.

    Example:
        >>> module = torch.nn.Linear(3, 2)
        >>> pydist.save_checkpoint("step-2", pydist.layout_of(module), module)
    """
    channel, folder = Channel(group, as_timedelta(timeout)), Path(path).expanduser()
    rank, writers = channel.rank, layout.ranks[:: ceil_div(len(layout.ranks), _MOST_WRITERS)]
    with ExitStack() as cleanup:
        with channel.together(_STEP) as ballot:
            name = None if dtype is None else dtype_name(dtype)
            if name not in (None, *CASTABLE):
                raise PydistError(f"dtype must be one of {', '.join(CASTABLE)}, not {name}")
            ballot.vote("dtype", name)
            ballot.vote("max_file_bytes", as_int(max_file_bytes, "max_file_bytes", least=1))
            if unsaved := unsaved_entries(layout, weights, rank):
                ballot.vote("unsaved", tuple(unsaved))
            if rank == writers[0]:
                ballot.vote("companions", companions := companions_of(layout, weights, name))
                ballot.vote("remarks", (*remarks(folder, layout, weights, companions.config_json),))
        ballot.require_same("dtype")
        ballot.require_same("max_file_bytes")
        (companions,), (said,) = ballot.tally("companions"), ballot.tally("remarks")
        if unsaved := [*dict.fromkeys(key for keys in ballot.tally("unsaved") for key in keys)]:
            said += (f"{some(unsaved, 12)} will not be saved: the layout has no such tensor",)

        with channel.together(_STEP) as ballot:
            for remark in said:
                warnings.warn(remark, stacklevel=2)
            model = saved_model(layout, name, companions.unsaved)
            files = divide_into_files(model, len(writers), max_file_bytes)
            mine = files[writers.index(rank) :: len(writers)] if rank in writers else []
            image = FileImage(mine)
            if rank == 0:
                ballot.vote("draft", cleanup.enter_context(drafting(folder)).name)
        draft = folder.joinpath(*ballot.tally("draft"))
        with channel.together(_STEP):
            if mine and not appears(draft):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")

        total, parts = sum(map(data_bytes, files)), partly_held(layout.model)
        advance = cleanup.enter_context(progress_bar("save", total, shown=progress and rank == 0))
        for first in range(0, len(files), len(writers)):
            wave = dict(zip(writers, files[first:], strict=False))
            names = [name for file in wave.values() for name in file]
            plan = ReshardPlan(layout, [files_layout(model, wave, parts)], None, names)
            with Resharder(
                plan, group=group, staging_bytes=_STAGING_BYTES, timeout=timeout
            ) as sync:
                sync.run(weights, image.lay_out(wave.get(rank, {})))
            with channel.together(_STEP):
                if rank in wave:
                    image.write(draft / shard_name(first + writers.index(rank), len(files)))
            advance(sum(map(data_bytes, wave.values())))

        with channel.together(_STEP):
            if rank == 0:
                homes = {n: shard_name(i, len(files)) for i, file in enumerate(files) for n in file}
                commit(draft, homes, total, companions, model.dtype)
                cleanup.close()
