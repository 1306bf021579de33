"""Writes a folder: reshards into a wave of files at a time, writes them, and commits."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import data_bytes, divide_into_files
from pydist.core.formats.files_layout import files_layout, partly_held
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan
from pydist.shell.checkpoints.commit import commit, finish_in_place, shard_name
from pydist.shell.checkpoints.companions import Companions
from pydist.shell.checkpoints.draft import Draft, drafting
from pydist.shell.checkpoints.file_image import FileImage
from pydist.shell.checkpoints.folder import PathLike
from pydist.shell.group.channel import Channel
from pydist.shell.group.collectives import appears
from pydist.shell.sync.resharder import Resharder
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.weights.binding import Weights

_MOST_WRITERS = 64
_STAGING_BYTES = 64 << 20
MAX_FILE_BYTES = 2 << 30


class Job(NamedTuple):
    path: PathLike
    model: ModelSpec
    """What the files hold. Values are cast, quantised or dequantised to fit it."""
    companions: Companions
    max_file_bytes: int
    progress: bool


def write_folder(
    channel: Channel,
    job: Job,
    layout: Layout,
    weights: Weights | None,
    after_each_wave: Callable[[], object] = lambda: None,
) -> None:
    """Collective."""
    path, model, companions, max_file_bytes, progress = job
    folder, rank = Path(path).expanduser(), channel.rank
    writers = layout.ranks[:: ceil_div(len(layout.ranks), _MOST_WRITERS)]
    with ExitStack() as cleanup:
        with channel.together() as ballot:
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
                plan, group=channel.group, staging_bytes=_STAGING_BYTES, timeout=channel.timeout
            ) as sync:
                sync.run(weights, image.lay_out(wave.get(rank, {})))
            with channel.together():
                if rank in wave:
                    image.write(draft.shards / shard_name(first + writers.index(rank), len(files)))
            after_each_wave()
            advance(sum(map(data_bytes, wave.values())))

        with channel.together():
            if rank == 0:
                homes = {n: shard_name(i, len(files)) for i, file in enumerate(files) for n in file}
                if in_place:
                    finish_in_place(folder, homes, total, companions, model)
                else:
                    commit(draft.path, homes, total, companions, model)
                cleanup.close()
