"""Writes a folder: reshards into a load for each writer while it writes the last, and commits."""

import errno
import fcntl
import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import data_bytes, divide_into_files
from pydist.core.formats.files_layout import files_layout, partly_held
from pydist.core.formats.loads import BLOCK_BYTES, Load, loads_of
from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan
from pydist.core.planning.planner import Planner
from pydist.core.values import EMPTY
from pydist.shell.checkpoints.commit import commit, finish_in_place, shard_name
from pydist.shell.checkpoints.companions import Companions
from pydist.shell.checkpoints.draft import Draft, drafting
from pydist.shell.checkpoints.folder import PathLike, writing
from pydist.shell.group.channel import Channel
from pydist.shell.group.collectives import appears
from pydist.shell.sync.resharder import Resharder, run_after
from pydist.tensors.copying import storage
from pydist.tensors.copying.memory import DTYPES, as_array
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.warning import warn
from pydist.tensors.weights.binding import Bound, Weights


class Writer:
    def __init__(self, load_bytes: int, loads: int) -> None:
        """`load_bytes` is the size of a load."""
        buffers = (
            storage.empty(load_bytes + BLOCK_BYTES, torch.uint8, "cpu") for _ in range(2)[:loads]
        )
        self._buffers = deque(buffer[-buffer.data_ptr() % BLOCK_BYTES :] for buffer in buffers)
        self._thread, self._writes = ThreadPoolExecutor(1), deque[Future[None]]()
        self._open, self._has_failed = ExitStack(), False

    def lay_out(self, load: Load) -> dict[str, Tensor]:
        """Wait for a buffer. Returns the load's slices in it, to be filled."""
        self.wait(but=1)
        return {
            name: self._buffers[0][at : at + (end - begin) * dtypes.itemsize(dtype)].view(
                DTYPES[dtypes.CODES[dtype]]
            )
            for name, (begin, end, dtype, at) in load.slices.items()
        }

    def write(self, load: Load, path_of: Callable[[int], Path]) -> None:
        """Start on the load that was laid out last."""
        self._writes.append(self._thread.submit(self._write, load, self._buffers[0], path_of))
        self._buffers.rotate()

    def wait(self, but: int = 0) -> None:
        """Until the disk has all loads but the last few."""
        while len(self._writes) > but:
            self._writes.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._open.close()

    def _write(self, load: Load, buffer: Tensor, path_of: Callable[[int], Path]) -> None:
        """A file is opened once and written in order, which is all that an S3 mount allows."""
        if self._has_failed:
            return
        self._has_failed = True
        for file, begin, end, at, header, is_last in load.extents:
            data, path = as_array(buffer).data[at : at + end - begin], path_of(file)
            data[: len(header)] = header
            with writing(path):
                if not begin:
                    self._file = self._open.enter_context(path.open("xb", buffering=0))
                blocks = data[: len(data) // BLOCK_BYTES * BLOCK_BYTES]
                done = _write_directly(descriptor := self._file.fileno(), blocks, begin)
                while done < len(data):
                    done += os.pwrite(descriptor, data[done:], begin + done)
                if is_last:
                    os.fsync(descriptor)
                    self._open.close()
        self._has_failed = False


def _write_directly(descriptor: int, blocks: memoryview, offset: int) -> int:
    """Write past the page cache where that is allowed. It saves a copy, and the memory for it."""
    flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < len(blocks):
            done += os.pwrite(descriptor, blocks[done:], offset + done)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done


_MOST_WRITERS = 64
_LEAST_LOAD_BYTES = 2 << 20
_STAGING_BYTES = 64 << 20
MAX_FILE_BYTES = 2 << 30


class Job(NamedTuple):
    path: PathLike
    model: ModelSpec
    """What the files hold. Values are cast, quantised or dequantised to fit it."""
    companions: Companions
    max_file_bytes: int
    progress: str | None
    """The label of a progress bar, if one is wanted."""
    carried: Mapping[str, Path] = EMPTY
    """Files to copy, by their paths in the folder. Only rank 0's count."""


def _reshard(channel: Channel, plan: ReshardPlan, source: Bound, into: Weights) -> None:
    group, timeout = channel.group, channel.timeout
    with Resharder(plan, group=group, staging_bytes=_STAGING_BYTES, timeout=timeout) as sync:
        run_after(lambda: None, sync, source, lambda: into, verify=False)


def _narrowed(layout: Layout, model: ModelSpec) -> set[str]:
    """The tensors that are saved in a dtype with a smaller range than their own."""
    index = index_of(layout)
    most = {name: torch.finfo(getattr(torch, name)).max for name in dtypes.CASTABLE}
    return {
        name
        for name, code in zip(index.names, index.dtypes, strict=False)
        if name in model.shapes and dtypes.NAMES[code] in most
        if most.get(model.dtype_of(name), math.inf) < most[dtypes.NAMES[code]]
    }


def write_folder(
    channel: Channel,
    job: Job,
    layout: Layout,
    weights: Weights | None,
    after_each_wave: Callable[[list[str]], object] = lambda _: None,
) -> None:
    """Collective."""
    path, model, companions, max_file_bytes, progress, carried = job
    folder, rank = Path(path).expanduser(), channel.rank
    writers = layout.ranks[:: ceil_div(len(layout.ranks), _MOST_WRITERS)]
    with ExitStack() as cleanup:
        with channel.together() as ballot:
            files = divide_into_files(model, len(writers), max_file_bytes)
            load_bytes = min(max(map(data_bytes, files)), max_file_bytes) // 2
            load_bytes = round_up(max(load_bytes, _LEAST_LOAD_BYTES), BLOCK_BYTES)
            loads = {
                writer: list(
                    loads_of(dict(list(enumerate(files))[first :: len(writers)]), load_bytes)
                )
                for first, writer in enumerate(writers)
            }
            mine = loads.get(rank, [])
            source = Bound(weights, Planner(layout, [layout], None, None).ends(rank)[0], "source")
            if rank == 0:
                draft = cleanup.enter_context(drafting(folder))
                ballot.vote("draft", (draft.path.name, draft.in_place, str(path)))
            writer = cleanup.enter_context(closing(Writer(load_bytes, len(mine))))
        hidden, in_place, asked = ballot.tally("draft", tuple[str, bool, str])[0]
        draft = Draft(folder / Path(hidden).name, in_place)
        with channel.together():
            # A rank that names another folder may be in another save, and so must see this one.
            if (mine or (rank in layout.ranks and asked != str(path))) and not appears(draft.path):
                raise PydistError(f"this rank's {folder} is not rank 0's; save to a shared folder")

        total, parts = sum(map(data_bytes, files)), partly_held(layout.model)
        narrowed, infinite = _narrowed(layout, model), list[str]()
        shown = bool(progress) and rank == 0
        advance = cleanup.enter_context(progress_bar(str(progress), total, shown=shown))
        for number in range(max(map(len, loads.values()))):
            wave = {each: its[number] for each, its in loads.items() if number < len(its)}
            with channel.together():
                tensors = writer.lay_out(wave[rank]) if rank in wave else {}
            if slices := {each: load.slices for each, load in wave.items() if load.slices}:
                names = list(dict.fromkeys(name for its in slices.values() for name in its))
                plan = ReshardPlan(layout, [files_layout(model, slices, parts)], None, names)
                _reshard(channel, plan, source, tensors)
                after_each_wave(names)
            checked = (name for name in tensors if name in narrowed)
            infinite += [name for name in checked if any(map(math.isinf, tensors[name].aminmax()))]
            if rank in wave:
                writer.write(wave[rank], lambda file: draft.shards / shard_name(file, len(files)))
            advance(sum(load.nbytes for load in wave.values()))
        with channel.together() as ballot:
            writer.wait()
            ballot.vote("infinite", infinite)
        with channel.together():
            if infinite := sorted(set().union(*ballot.values("infinite", list[str]))):
                warn(f"{some(infinite)} has values that are infinite in {model.dtype}")

        with channel.together():
            if rank == 0:
                homes = {n: shard_name(i, len(files)) for i, file in enumerate(files) for n in file}
                if in_place:
                    finish_in_place(folder, homes, total, companions, carried, model)
                else:
                    commit(draft.path, homes, total, companions, carried, model)
                cleanup.close()
