"""Which device and collective library a process uses, and how many GPUs a driver reports."""

import re
from collections.abc import Iterable

from pydist.core.errors import PydistError
from pydist.core.values import as_int

_BACKENDS = {"cuda": "nccl", "npu": "hccl", "xpu": "xccl"}


def backend_for(device_type: str) -> str:
    """The collective library for a type of device. ROCm calls itself cuda, and RCCL nccl."""
    return _BACKENDS.get(device_type, "gloo")


def device_index(local_rank: int, visible: int) -> int:
    """The index of a local rank's device, among the `visible` ones.

    A scheduler may show each task only its own device, as device 0.
    """
    as_int(local_rank, "local_rank", least=0)
    if visible <= 1:
        return 0
    if local_rank >= visible:
        raise PydistError(
            f"local rank {local_rank} has no device, since {visible} are visible; "
            f"start at most {visible} processes on a node, or show each only its own device"
        )
    return local_rank


def count_nvidia_gpus(listing: str) -> int:
    """The GPUs in the output of `nvidia-smi -L`. MIG slices, listed indented, do not count."""
    return len(re.findall(r"^GPU [0-9]+:", listing, re.MULTILINE))


def count_kfd_gpus(properties: Iterable[str]) -> int:
    """The GPUs among ROCm's kfd topology nodes, given their `properties`. CPUs have no SIMDs."""
    has_simds = re.compile(r"^simd_count 0*[1-9]", re.MULTILINE)
    return sum(1 for text in properties if has_simds.search(text))
