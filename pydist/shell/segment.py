"""A rank's shared memory: two counters, then what it sends, which is weights or votes.

The file never has a name. Peers open it through /proc, so no crash can leave anything behind.
"""

import fcntl
import mmap
import os
import stat
import time
import weakref
from datetime import timedelta
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pydist import _native
from pydist.core.job.blame import Lost

FOLDER = "/dev/shm"
Counter = Literal["packed", "unpacked"]

_COUNTER_OFFSETS = {"packed": 0, "unpacked": 128}
_HEADER_BYTES = mmap.PAGESIZE
_LOOK_MILLISECONDS = 50


class Address(NamedTuple):
    process: int
    descriptor: int
    device: int
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        status = os.fstat(descriptor)
        return cls(os.getpid(), descriptor, status.st_dev, status.st_ino)

    def open(self, flags: int) -> int:
        found = os.stat(path := f"/proc/{self.process}/fd/{self.descriptor}")
        is_nameless = stat.S_ISREG(found.st_mode) and not found.st_nlink
        if not is_nameless or (found.st_dev, found.st_ino) != (self.device, self.inode):
            raise OSError(f"{path} is not the peer's shared memory")
        return os.open(path, flags)


class Segment:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)

    def _map(self) -> Self:
        self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        self._counters = {name: self._bytes[at : at + 8] for name, at in _COUNTER_OFFSETS.items()}
        return self

    @classmethod
    def create(cls, lanes_bytes: int) -> Self:
        """Raises OSError where there is no such memory, or too little."""
        if not hasattr(os, "O_TMPFILE"):
            raise OSError("the shared transport needs Linux")
        segment = cls(os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600))
        # Reserving now turns a small /dev/shm into an error here, and not a SIGBUS later.
        os.posix_fallocate(segment._descriptor, 0, _HEADER_BYTES + lanes_bytes)
        # Held until this rank closes the segment or dies, which is how its peers can tell.
        fcntl.flock(segment._descriptor, fcntl.LOCK_EX)
        return segment._map()

    @classmethod
    def open(cls, address: Address) -> Self:
        return cls(address.open(os.O_RDWR))._map()

    @property
    def address(self) -> Address:
        return Address.of(self._descriptor)

    @property
    def contents(self) -> NDArray[np.uint8]:
        return self._bytes[_HEADER_BYTES:]

    def publish(self, counter: Counter, value: int) -> None:
        _native.publish(self._counters[counter], value)

    def wait(self, counter: Counter, value: int, owner: int, timeout: timedelta) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not _native.reaches(self._counters[counter], value, _LOOK_MILLISECONDS):
            self.require(counter, value, owner)
            if time.monotonic() > deadline:
                raise Lost(owner, f"stalled for over {timeout.total_seconds():g} s", timed_out=True)

    def require(self, counter: Counter, value: int, owner: int) -> None:
        """Raise if the counter will never get there."""
        if self._is_abandoned() and not _native.reaches(self._counters[counter], value, 0):
            raise Lost(owner, "its shared memory was given up", timed_out=False)

    def _is_abandoned(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """The memory goes once no process has a view of it."""
        if self._close.alive:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._close()
