"""A safetensors file assembled in memory, and written to disk in one piece."""

import errno
import fcntl
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pydist.core import dtypes
from pydist.core.formats.checkpoint import Stored, data_bytes, file_header
from pydist.shell.checkpoints.folder import writing
from pydist.tensors.copying import storage
from pydist.tensors.copying.memory import DTYPES, as_array

_BLOCK_BYTES = 4096


class FileImage:
    """Room for the largest of `files`, which they use in turn."""

    def __init__(self, files: Sequence[Mapping[str, Stored]]) -> None:
        largest = max(len(file_header(file)) + data_bytes(file) for file in (*files, {}))
        room = storage.empty(largest + _BLOCK_BYTES, torch.uint8, "cpu")
        self._room = self._image = room[-room.data_ptr() % _BLOCK_BYTES :]

    def lay_out(self, file: Mapping[str, Stored]) -> dict[str, Tensor]:
        """Start on a file. Returns its tensors, to be filled."""
        header = file_header(file)
        self._image = self._room[: len(header) + data_bytes(file)]
        as_array(self._image).data[: len(header)] = header
        data = self._image[len(header) :]
        return {
            name: data[t.offset_bytes :][: t.nbytes]
            .view(DTYPES[dtypes.CODES[t.dtype]])
            .view(t.shape)
            for name, t in file.items()
        }

    def write(self, path: Path) -> None:
        """Returns once the disk has it."""
        data = as_array(self._image).data
        with writing(path), path.open("xb", buffering=0) as stream:
            done = _write_directly(
                stream.fileno(), data[: len(data) // _BLOCK_BYTES * _BLOCK_BYTES]
            )
            while done < len(data):
                done += os.pwrite(stream.fileno(), data[done:], done)
            os.fsync(stream.fileno())


def _write_directly(descriptor: int, blocks: memoryview) -> int:
    """Write past the page cache where that is allowed. It saves a copy, and the memory for it."""
    flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < len(blocks):
            done += os.pwrite(descriptor, blocks[done:], done)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done
