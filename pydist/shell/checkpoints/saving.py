"""Saves a layout's weights as a Hugging Face folder: reshard into files, write, commit."""

import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import data_bytes, divide_into_files, saved_model
from pydist.core.formats.files_layout import files_layout, partly_held
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.layout import Layout
from pydist.core.planning.plan import ReshardPlan
from pydist.core.values import as_int
from pydist.shell.checkpoints.commit import commit, finish_in_place, shard_name
from pydist.shell.checkpoints.companions import Companions, companions_of
from pydist.shell.checkpoints.draft import Draft, drafting
from pydist.shell.checkpoints.file_image import FileImage
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.checkpoints.review import remarks, remarks_on_weights, vote_on_weights
from pydist.shell.group.channel import collective
from pydist.shell.group.collectives import appears
from pydist.shell.group.groups import Group
from pydist.shell.group.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.shell.sync.resharder import Resharder
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.weights.binding import Weights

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
    folder = Path(path).expanduser()
    writers = layout.ranks[:: ceil_div(len(layout.ranks), _MOST_WRITERS)]
    with (
        collective(group, "save_checkpoint", as_timedelta(timeout)) as channel,
        ExitStack() as cleanup,
    ):
        rank = channel.rank
        with channel.together() as ballot:
            name = None if dtype is None else dtype_name(dtype)
            if name not in (None, *CASTABLE):
                raise PydistError(f"dtype must be one of {', '.join(CASTABLE)}, not {name}")
            if (last := max(layout.ranks)) >= channel.size:
                raise PydistError(
                    f"the layout has rank {last}, but the group has {channel.size} ranks"
                )
            ballot.vote("dtype", name)
            ballot.vote("max_file_bytes", as_int(max_file_bytes, "max_file_bytes", least=1))
            vote_on_weights(ballot, layout, weights, rank)
            if rank == writers[0]:
                ballot.vote("companions", companions := companions_of(layout, weights, name))
                ballot.vote("remarks", [*remarks(folder, layout, weights, companions.config_json)])
        for topic in ("the layout", "dtype", "max_file_bytes"):
            ballot.require_same(topic)
        companions = ballot.tally("companions", Companions)[writers[0]]
        said = [
            *ballot.tally("remarks", list[str])[writers[0]],
            *remarks_on_weights(ballot, layout),
        ]

        with channel.together() as ballot:
            for remark in said:
                warnings.warn(remark, stacklevel=2)
            model = saved_model(layout, name, companions.unsaved)
            files = divide_into_files(model, len(writers), max_file_bytes)
            mine = files[writers.index(rank) :: len(writers)] if rank in writers else []
            image = FileImage(mine)
            if rank == 0:
                draft = cleanup.enter_context(drafting(folder))
                ballot.vote("draft", (draft.path.name, draft.in_place, str(path)))
        hidden, in_place, asked = ballot.tally("draft", tuple[str, bool, str])[0]
        draft = Draft(folder / Path(hidden).name, in_place)
        with channel.together():
            # A rank that names another folder may be in another save, and so must see this one.
            if (mine or (rank in layout.ranks and asked != str(path))) and not appears(draft.path):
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
            with channel.together():
                if rank in wave:
                    image.write(draft.shards / shard_name(first + writers.index(rank), len(files)))
            advance(sum(map(data_bytes, wave.values())))

        with channel.together():
            if rank == 0:
                homes = {n: shard_name(i, len(files)) for i, file in enumerate(files) for n in file}
                if in_place:
                    finish_in_place(folder, homes, total, companions)
                else:
                    commit(draft.path, homes, total, companions, model.dtype)
                cleanup.close()
