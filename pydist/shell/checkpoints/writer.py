"""Writes a rank's files in the background, out of two buffers that are filled in turn."""

import errno
import fcntl
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from pydist.core import dtypes
from pydist.core.formats.loads import BLOCK_BYTES, Load
from pydist.shell.checkpoints.folder import writing
from pydist.tensors.copying import storage
from pydist.tensors.copying.memory import DTYPES, as_array


class Writer:
    def __init__(self, room_bytes: int, loads: int) -> None:
        """`room_bytes` is the size of a load."""
        rooms = (
            storage.empty(room_bytes + BLOCK_BYTES, torch.uint8, "cpu") for _ in range(2)[:loads]
        )
        self._rooms = deque(room[-room.data_ptr() % BLOCK_BYTES :] for room in rooms)
        self._thread, self._writes = ThreadPoolExecutor(1), deque[Future[None]]()
        self._open, self._has_failed = ExitStack(), False

    def lay_out(self, load: Load) -> dict[str, Tensor]:
        """Wait for a buffer. Returns the load's slices in it, to be filled."""
        self.wait(but=1)
        return {
            name: self._rooms[0][at : at + (end - begin) * dtypes.itemsize(dtype)].view(
                DTYPES[dtypes.CODES[dtype]]
            )
            for name, (begin, end, dtype, at) in load.slices.items()
        }

    def write(self, load: Load, path_of: Callable[[int], Path]) -> None:
        """Start on the load that was laid out last."""
        self._writes.append(self._thread.submit(self._write, load, self._rooms[0], path_of))
        self._rooms.rotate()

    def wait(self, but: int = 0) -> None:
        """Until the disk has all loads but the last few."""
        while len(self._writes) > but:
            self._writes.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._open.close()

    def _write(self, load: Load, room: Tensor, path_of: Callable[[int], Path]) -> None:
        """A file is opened once and written in order, which is all that an S3 mount allows."""
        if self._has_failed:
            return
        self._has_failed = True
        for file, begin, end, at, header, is_last in load.extents:
            data, path = as_array(room).data[at : at + end - begin], path_of(file)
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
