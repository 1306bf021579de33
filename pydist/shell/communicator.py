"""An NCCL communicator that only pydist uses, made through NCCL's own interface.

One that torch makes cannot be aborted while it starts, and takes its settings from the environment.
torch also registers every private memory pool with it, and after an engine's sleep NCCL would go
on writing into the pages that the pool had before. No call here blocks. Each raises OSError.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import torch

from pydist.copy.cuda_streams import linked, on_stream, own_stream
from pydist.reshard.executor.carrier import Messages

MOST_BYTES = 256 << 20
"""The GPU memory to allow for one. With all the channels that it likes, NCCL takes about 1 GiB."""
_MOST_CHANNELS = 8
_UINT8, _IN_PROGRESS, _UNSET = 1, 7, -(1 << 31)
_MAGIC, _VERSION = 0xCAFEBEEF, 21700


class _Id(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """The start of `ncclConfig_t`, as of NCCL 2.17. Any later one fills in the rest."""

    _fields_ = (
        ("size", c_size_t),
        *((name, c_uint) for name in ("magic", "version")),
        *((name, c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
    )


def _is_done(name: str, code: int) -> bool:
    if code not in (0, _IN_PROGRESS):
        (describe := linked("ncclGetErrorString")).restype = ctypes.c_char_p
        raise OSError(f"{name} gave {describe(code).decode()}")
    return code == 0


def _call(name: str, *arguments: object) -> None:
    _is_done(name, linked(name)(*arguments))


def loaded_version() -> int:
    """That of the library in this process. torch reports the one that it was built with."""
    version = c_int()
    _call("ncclGetVersion", byref(version))
    return version.value


def new_token() -> str:
    """One member makes it, and all start their communicator with it."""
    _call("ncclGetUniqueId", byref(made := _Id()))
    return bytes(made).hex()


class Communicator:
    def __init__(self, token: str, members: Sequence[int], rank: int, device: torch.device) -> None:
        """Begins to start it. `members` are ranks of the group, each on a GPU of its own."""
        self.token, self.stream = token, own_stream(device)
        self._numbers = {member: number for number, member in enumerate(members)}
        self._handle = c_void_p()
        # A peer may be gone, and an orderly shutdown would wait for it.
        self.abort = weakref.finalize(self, linked("ncclCommAbort"), self._handle)
        config = _Config(
            ctypes.sizeof(_Config), _MAGIC, _VERSION, 0, _UNSET, _UNSET, _MOST_CHANNELS
        )
        place = len(members), _Id.from_buffer_copy(bytes.fromhex(token)), self._numbers[rank]
        with torch.cuda.device(device):
            _call("ncclCommInitRankConfig", byref(self._handle), *place, byref(config))

    @property
    def is_alive(self) -> bool:
        return self.abort.alive

    def is_ready(self) -> bool:
        """Whether it has started, and what was posted last has been launched on `stream`."""
        if not self.is_alive:
            raise OSError("its communicator has been aborted")
        _call("ncclCommGetAsyncError", self._handle, byref(state := c_int()))
        return _is_done("NCCL", state.value)

    def post(self, sends: Messages, receives: Messages) -> None:
        """They follow what the current stream has queued. Apart, they could deadlock."""
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        where = self._handle, c_void_p(self.stream.cuda_stream)
        with on_stream(self.stream):
            _call("ncclGroupStart")
            try:
                for name, messages in (("ncclRecv", receives), ("ncclSend", sends)):
                    for peer, data in messages:
                        what = c_void_p(data.data_ptr()), c_size_t(data.nbytes), _UINT8
                        _call(name, *what, self._numbers[peer], *where)
            finally:
                _call("ncclGroupEnd")
