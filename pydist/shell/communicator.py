"""An NCCL communicator that only pydist uses, made through NCCL's own interface.

One that torch makes cannot be aborted while it starts, and takes its settings from the environment.
torch also registers every private memory pool with it, and after an engine's sleep NCCL would go
on writing into the pages that the pool had before. No call here blocks, and each raises OSError
when it fails.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import torch
from torch import Tensor

from pydist.copy.cuda_streams import linked, on_stream, own_stream

_MOST_CHANNELS = 8

# Constants of nccl.h.
_SUCCESS = 0
_IN_PROGRESS = 7
_UINT8 = 1
_UNSET = -(1 << 31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700


def most_bytes() -> int:
    """The GPU memory to allow for a communicator. With no limit on channels, NCCL takes 1 GiB."""
    return (512 if os.environ.get("NCCL_CUMEM_ENABLE") == "0" else 256) << 20


class _NcclUniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _NcclConfig(ctypes.Structure):
    """The start of `ncclConfig_t`, as of NCCL 2.17. A later NCCL fills in the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
    )


def _is_done(name: str, code: int) -> bool:
    """Whether one of NCCL's result codes means success, and not "in progress". Raises any error."""
    if code not in (_SUCCESS, _IN_PROGRESS):
        describe = linked("ncclGetErrorString")
        describe.restype = ctypes.c_char_p
        raise OSError(f"{name} gave {describe(code).decode()}")
    return code == _SUCCESS


def _call(name: str, *arguments: object) -> None:
    _is_done(name, linked(name)(*arguments))


def loaded_version() -> int:
    """The version of the NCCL in this process. torch reports the one that it was built with."""
    version = c_int()
    _call("ncclGetVersion", byref(version))
    return version.value


def new_token() -> str:
    """A new NCCL id, as text. One member makes it, and all start their communicator with it."""
    unique_id = _NcclUniqueId()
    _call("ncclGetUniqueId", byref(unique_id))
    return bytes(unique_id).hex()


class Communicator:
    """One member's handle on a communicator, with the CUDA stream on which its messages run."""

    def __init__(self, token: str, members: Sequence[int], rank: int, device: torch.device) -> None:
        """Begin to start it. `members` are ranks of the group, each on a GPU of its own."""
        self.token = token
        self.stream = own_stream(device)
        self._nccl_ranks = {member: number for number, member in enumerate(members)}
        self._handle = c_void_p()
        # A peer may be gone, and an orderly shutdown would wait for it.
        self.abort = weakref.finalize(self, linked("ncclCommAbort"), self._handle)
        config = _NcclConfig(
            size=ctypes.sizeof(_NcclConfig),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=0,
            cgaClusterSize=_UNSET,
            minCTAs=_UNSET,
            maxCTAs=_MOST_CHANNELS,
        )
        unique_id = _NcclUniqueId.from_buffer_copy(bytes.fromhex(token))
        with torch.cuda.device(device):
            _call(
                "ncclCommInitRankConfig",
                byref(self._handle),
                len(members),
                unique_id,
                self._nccl_ranks[rank],
                byref(config),
            )

    @property
    def is_alive(self) -> bool:
        return self.abort.alive

    def is_ready(self) -> bool:
        """Whether it has started, and what was posted last has been launched on `stream`."""
        if not self.is_alive:
            raise OSError("its communicator has been aborted")
        state = c_int()
        _call("ncclCommGetAsyncError", self._handle, byref(state))
        return _is_done("NCCL", state.value)

    def post(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Post messages, each a peer and contiguous bytes, after the current stream's work.

        They all go in one NCCL group. Posted apart, sends and receives could deadlock.
        """
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        stream = c_void_p(self.stream.cuda_stream)
        with on_stream(self.stream):
            _call("ncclGroupStart")
            try:
                for name, messages in (("ncclRecv", receives), ("ncclSend", sends)):
                    for peer, data in messages:
                        address = c_void_p(data.data_ptr())
                        count = c_size_t(data.nbytes)
                        nccl_peer = self._nccl_ranks[peer]
                        _call(name, address, count, _UINT8, nccl_peer, self._handle, stream)
            finally:
                _call("ncclGroupEnd")
