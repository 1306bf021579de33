"""A rank's shared memory: a page with two counters, then what it sends, which is weights or votes.

The file never has a name. Peers open it through /proc, so no crash can leave anything behind. Its
owner holds a lock on it until it closes the segment or dies, which is how a waiting peer can tell.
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
from pydist.core.job.messages import PeerLost

FOLDER = "/dev/shm"

CounterName = Literal["packed", "unpacked"]
"""How far the owner has got in writing its own segment, and in reading those of its peers."""

_COUNTER_OFFSETS = {"packed": 0, "unpacked": 128}
_COUNTER_BYTES = 8
_HEADER_BYTES = mmap.PAGESIZE
_LIVENESS_MILLISECONDS = 50
"""How often a wait checks that the owner is still there."""


class SegmentAddress(NamedTuple):
    """Where another process of this host finds a file that has no name.

    The device and the inode show that the descriptor has not been reused for another file.
    """

    process: int
    descriptor: int
    device: int
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> Self:
        """The address of one of this process's open files."""
        status = os.fstat(descriptor)
        return cls(os.getpid(), descriptor, status.st_dev, status.st_ino)

    def open(self, flags: int) -> int:
        """Open the file, and return a descriptor. Raises OSError if anything else is there."""
        path = f"/proc/{self.process}/fd/{self.descriptor}"
        status = os.stat(path)
        is_nameless = stat.S_ISREG(status.st_mode) and status.st_nlink == 0
        if not is_nameless or (status.st_dev, status.st_ino) != (self.device, self.inode):
            raise OSError(f"{path} is not the peer's shared memory")
        return os.open(path, flags)


class Segment:
    """A mapping of a rank's shared memory. Its owner calls `create`, and its peers `open`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close_descriptor = weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, nbytes: int) -> Self:
        """A new segment with room for `nbytes`. Raises OSError where there is too little."""
        if not hasattr(os, "O_TMPFILE"):
            raise OSError("the shared transport needs Linux")
        segment = cls(os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600))
        # Reserving now turns a small /dev/shm into an error here, and not a SIGBUS later.
        os.posix_fallocate(segment._descriptor, 0, _HEADER_BYTES + nbytes)
        fcntl.flock(segment._descriptor, fcntl.LOCK_EX)
        segment._map()
        return segment

    @classmethod
    def open(cls, address: SegmentAddress) -> Self:
        """A peer's segment. Raises OSError if this process cannot reach it."""
        segment = cls(address.open(os.O_RDWR))
        segment._map()
        return segment

    def _map(self) -> None:
        self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        self._counters = {
            name: self._bytes[offset : offset + _COUNTER_BYTES]
            for name, offset in _COUNTER_OFFSETS.items()
        }

    @property
    def address(self) -> SegmentAddress:
        """What a peer needs to open this segment."""
        return SegmentAddress.of(self._descriptor)

    @property
    def contents(self) -> NDArray[np.uint8]:
        """The memory after the counters."""
        return self._bytes[_HEADER_BYTES:]

    def publish(self, counter: CounterName, value: int) -> None:
        """Set a counter. A peer that sees the value also sees all that was written before it."""
        _native.publish(self._counters[counter], value)

    def wait(self, counter: CounterName, value: int, owner: int, timeout: timedelta) -> None:
        """Wait until a counter reaches a value. Raises PeerLost if rank `owner` is gone or late."""
        # Hot, and no use of `polling`: the native call blocks, and returns as the counter moves.
        deadline = time.monotonic() + timeout.total_seconds()
        while not _native.reaches(self._counters[counter], value, _LIVENESS_MILLISECONDS):
            self.require(counter, value, owner)
            if time.monotonic() > deadline:
                reason = f"stalled for over {timeout.total_seconds():g} s"
                raise PeerLost(owner, reason, timed_out=True)

    def require(self, counter: CounterName, value: int, owner: int) -> None:
        """Raise PeerLost if rank `owner` has left before the counter reached the value."""
        if self._is_abandoned() and not _native.reaches(self._counters[counter], value, 0):
            raise PeerLost(owner, "its shared memory was given up", timed_out=False)

    def _is_abandoned(self) -> bool:
        """Whether the owner's lock is gone."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """Release the lock and the file. The memory goes once no process has a view of it."""
        if self._close_descriptor.alive:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._close_descriptor()
