"""Saves a layout's weights as a Hugging Face folder: reshard into files, write, commit."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import data_bytes, divide_into_files, files_layout, saved_config
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.config import plain_config
from pydist.core.planning.plan import plan_reshard, planner_of
from pydist.core.values import as_int
from pydist.shell.checkpoints.commit import commit, drafting, shard_name
from pydist.shell.checkpoints.file_image import FileImage
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.group.channel import Channel
from pydist.shell.group.collectives import appears
from pydist.shell.group.groups import TIMEOUT, Group, Timeout, as_timedelta
from pydist.shell.sync.resharder import Resharder
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.weights.binding import Bound, Weights

_STEP = "save_checkpoint"
_MOST_WRITERS = 64
_STAGING_BYTES = 64 << 20


def _check(layout: Layout, weights: Weights | None, rank: int) -> None:
    """Find what is wrong before the first file, and not at the last."""
    end = planner_of(plan_reshard(layout, layout)).work(rank).src
    if strays := Bound(weights, end, "source").stray_parameters():
        raise PydistError(
            f"the layout has no place for the parameters {some(strays)}, which would be lost; "
            "if that is meant, pass a mapping without them"
        )


def _config(layout: Layout, weights: Weights | None) -> Mapping[str, object] | None:
    """The model's config, or else that of a transformers module, which DDP may wrap."""
    own = getattr(weights, "config", None) or getattr(
        getattr(weights, "module", None), "config", None
    )
    if layout.model.config_json is None and own is not None and hasattr(own, "to_dict"):
        return {**plain_config(own), "dtype": index_of(layout).default_dtype}
    return saved_config(layout)


def save_checkpoint(
    path: PathLike,
    layout: Layout,
    weights: Weights | None,
    *,
    group: Group | None = None,
    max_file_bytes: int = 2 << 30,
    progress: bool = False,
    timeout: Timeout = TIMEOUT,
) -> None:
    """Write a sharded safetensors folder that `from_pretrained` opens. Collective.

    An earlier checkpoint in the folder stays whole until the new one is.

    Args:
        path: A folder that all ranks see.
        layout: How the weights lie.
        weights: A module or a mapping of tensors, or None on a rank outside the layout.
        group: By default the default process group.
        max_file_bytes: The size of a file, which is also what a writer holds at a time.
        progress: Show a bar on rank 0.
        timeout: The longest wait for another rank, in seconds or as a timedelta.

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
            _check(layout, weights, rank)
            ballot.vote("max_file_bytes", as_int(max_file_bytes, "max_file_bytes", least=1))
            files = divide_into_files(layout, len(writers), max_file_bytes)
            mine = files[writers.index(rank) :: len(writers)] if rank in writers else []
            image = FileImage(mine)
            if rank == writers[0]:
                ballot.vote("config", json.dumps(_config(layout, weights)))
            if rank == 0:
                ballot.vote("draft", cleanup.enter_context(drafting(folder)).name)
        ballot.require_same("max_file_bytes")
        draft = folder.joinpath(*ballot.tally("draft"))
        with channel.together(_STEP):
            if mine and not appears(draft):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")

        total = sum(map(data_bytes, files))
        advance = cleanup.enter_context(progress_bar("save", total, shown=progress and rank == 0))
        for first in range(0, len(files), len(writers)):
            wave = dict(zip(writers, files[first:], strict=False))
            names = [name for file in wave.values() for name in file]
            plan = plan_reshard(layout, files_layout(layout, wave), only=names)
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
                commit(draft, homes, total, json.loads(*ballot.tally("config")))
                cleanup.close()
