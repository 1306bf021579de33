"""A simulated card: a stand-in for cudart, the driver and NCCL, preloaded under the real torch.

torch's allocator, streams, events and device guards run as they are, on four pretended GPUs.
`python -m tests.card ARGUMENTS` is `python ARGUMENTS` on it.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
SOURCES = Path(find_spec("pydist").origin).with_name("csrc").resolve()
FOLDER = "SIMULATED_CARD"
"""The variable that names a folder for NCCL's messages. It is set only on the simulated card."""
IS_SIMULATED = FOLDER in os.environ
KERNEL_FLAGS = ["-std=c++17", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HERE}/include"]

REFUSES, IS_DEAF, FLIPS_A_BIT = 1, 2, 3


class State(ctypes.Structure):
    """This process's. The first six are faults to set, and the rest are there to be read."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            "total_bytes",  # Of each device.
            "launch_error",  # What a kernel's launch returns.
            "ipc_fault",  # Whether a mapping of a peer's memory shows zeros after its first page.
            "nccl_fault",  # One of the three above.
            "nccl_start_ms",
            "nccl_version",  # As ncclGetVersion gives it. 0 is that of the headers.
            "contexts",  # A bit for each device that has one.
            "device_waits",  # Waits for all of a device's streams.
            "launches",  # Of pydist's kernels and of torch's operators.
            "ipc_opens",
            "mappings",
            "communicators",
            "host_waits",  # Waits for a stream, an event or a device, and polls that found the end.
            "bytes_to_card",  # Over PCIe. NCCL's own are not counted.
            "bytes_to_host",
        )
    ]


def state():
    return State.in_dll(ctypes.CDLL("libcuda.so.1"), "card_state")


def _built(inputs, *arguments):
    key = hashlib.sha256(
        repr([x for x in arguments if isinstance(x, str) and "/" not in x]).encode()
        + b"".join(map(Path.read_bytes, inputs))
    )
    library = ROOT / "target" / "card" / f"{key.hexdigest()[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".draft")
            subprocess.run(["g++", "-shared", "-fPIC", *arguments, "-o", draft], check=True)
            draft.rename(library)
    return library


def kernels(sources=SOURCES, level="-O2"):
    """pydist's kernels, built for the host."""
    inputs = [*sorted(sources.iterdir()), HERE / "include" / "cuda_runtime.h"]
    return _built(inputs, *KERNEL_FLAGS, level, "-xc++", sources / "copy.cu")


def library():
    """It is built against NVIDIA's own headers, so every signature is the real one."""
    wheels = ("nvidia/cu13/include", "nvidia/nccl/include")
    headers = [f"-isystem{found}" for at in sys.path for x in wheels for found in Path(at).glob(x)]
    sources = sorted(HERE.glob("*.cpp"))
    flags = ["-std=c++20", "-O1", "-Wl,-soname,libcuda.so.1", *headers]
    return _built([*sources, HERE / "card.h"], *flags, *sources)
