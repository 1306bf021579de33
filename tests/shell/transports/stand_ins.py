"""For ranks on a CPU: a CUDA driver, and an NCCL with the real one's habits."""

import ctypes
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pydist.shell.group import communicator
from pydist.shell.group.background import meanwhile
from pydist.shell.transports import nccl

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")


def build_driver(folder):
    flags = [
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1,-Bsymbolic",
        "-o",
        folder / "libcuda.so.1",
    ]
    subprocess.run(["gcc", Path(__file__).with_name("driver.c"), *flags], check=True)
    return folder / "libcuda.so.1"


def load_driver(path):
    """In a rank's own process. Returns a function that gives a variable of the driver."""
    torch.cuda.is_available()  # It must have looked for the real one already.
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return lambda name: ctypes.c_int.in_dll(library, name)


class Work:
    """Completed also when it has failed, and `wait` does not tell."""

    def __init__(self, work):
        self.is_completed = meanwhile(work.wait).done

    def wait(self):
        pass


class Nccl:
    made = 0
    is_deaf = False
    """Then every receive completes at once, with nothing."""

    def __init__(self, store, rank, size, device):
        self._gloo = dist.ProcessGroupGloo(store, rank, size)
        self.size, self.is_aborted = size, False
        Nccl.made += 1

    def _get_backend(self, device):
        return mock.Mock(supports_coalescing=False)

    def send(self, tensors, peer, tag):
        return Work(self._gloo.send(tensors, peer, tag))

    def recv(self, tensors, peer, tag):
        return Work(self._gloo.recv([tensors[0].clone()] if self.is_deaf else tensors, peer, tag))

    def abort(self):
        self.is_aborted = True


def use_nccl(make=Nccl):
    mock.patch.object(communicator, "nccl_group", make).start()
    mock.patch.object(nccl, "borrowed_group", return_value=None).start()
