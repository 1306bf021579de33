"""Saves a layout's weights as a Hugging Face folder: reshard into files, write, commit."""

from contextlib import ExitStack
from pathlib import Path

from pydist.core.checkpoint import (
    data_bytes,
    divide_into_files,
    files_layout,
    saved_config,
)
from pydist.core.errors import PydistError
from pydist.core.frozen import whole
from pydist.core.layouts.base import Layout
from pydist.core.plan import plan_reshard
from pydist.shell.channel import Channel
from pydist.shell.collectives import appears
from pydist.shell.commit import commit, drafting, shard_name
from pydist.shell.file_image import FileImage
from pydist.shell.folder import PathLike
from pydist.shell.groups import TIMEOUT, Group, Timeout, as_timedelta
from pydist.shell.resharder import Resharder
from pydist.tensors.progress import progress_bar
from pydist.tensors.weights import Weights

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
) -> None:
    """Write a sharded safetensors folder that `from_pretrained` opens. Collective.

    All ranks must see the same folder, and one outside the layout passes None. Each writer holds
    one file at a time. An earlier checkpoint stays whole until the new one is.
    """
    channel, folder = Channel(group, as_timedelta(timeout)), Path(path).expanduser()
    writers = layout.ranks[:: -(-len(layout.ranks) // _MOST_WRITERS)]
    with ExitStack() as cleanup:
        with channel.together(_STEP) as ballot:
            files = divide_into_files(
                layout, len(writers), whole(max_file_bytes, "max_file_bytes", least=1)
            )
            ballot.vote("max_file_bytes", max_file_bytes)
            mine = (
                files[writers.index(channel.rank) :: len(writers)]
                if channel.rank in writers
                else []
            )
            image = FileImage(mine)
            if channel.rank == 0:
                ballot.vote("draft", cleanup.enter_context(drafting(folder)).name)
        ballot.require_same("max_file_bytes")
        draft = folder.joinpath(*ballot.tally("draft"))
        with channel.together(_STEP):
            if mine and not appears(draft):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")

        total, shown = sum(map(data_bytes, files)), progress and channel.rank == 0
        advance = cleanup.enter_context(progress_bar("save", total, shown=shown))
        for first in range(0, len(files), len(writers)):
            wave = dict(zip(writers, files[first:], strict=False))
            names = [name for file in wave.values() for name in file]
            plan = plan_reshard(layout, files_layout(layout, wave), only=names)
            own = wave.get(channel.rank, {})
            with Resharder(
                plan, group=group, staging_bytes=_STAGING_BYTES, timeout=timeout
            ) as sync:
                sync.run(weights, image.lay_out(own))
            with channel.together(_STEP):
                if own:
                    name = shard_name(first + writers.index(channel.rank), len(files))
                    image.write(draft / name)
            advance(sum(map(data_bytes, wave.values())))

        with channel.together(_STEP):
            if channel.rank == 0:
                homes = {n: shard_name(i, len(files)) for i, file in enumerate(files) for n in file}
                commit(draft, homes, total, saved_config(layout))
                cleanup.close()
