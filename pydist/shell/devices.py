"""This process's accelerator, through `torch.accelerator`, so that every kind takes one path."""

import ctypes
import gc
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from pydist.core.job.devices import count_kfd_gpus, count_nvidia_gpus, device_index
from pydist.shell.identity import get_local_rank, host_identity

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def _device_type() -> str:
    """The type of this process's accelerator, such as "cuda", or "cpu" if it has none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def get_device_module() -> ModuleType:
    """`torch.cuda`, `torch.npu`, `torch.mps` and so on, or `torch.cpu` with no accelerator.

    Example:
        >>> pydist.get_device_module().is_available()
        True
    """
    module: ModuleType = getattr(torch, _device_type())
    return module


def get_device_count() -> int:
    """The accelerators that this process can see; 0 with none.

    Example:
        >>> on_cpu = pydist.get_device_count() == 0
    """
    return 0 if _device_type() == "cpu" else torch.accelerator.device_count()


def get_device(local_rank: int | None = None) -> torch.device:
    """The device of a local rank. It is device 0 where only one is visible.

    Args:
        local_rank: By default this process's.

    Raises:
        PydistError: Several devices are visible, but too few.

    Example:
        >>> batch = torch.zeros(2, device=pydist.get_device())
    """
    if local_rank is None:
        local_rank = get_local_rank()
    index = device_index(local_rank, get_device_count())
    device_type = _device_type()
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, index)


def get_current_device() -> torch.device:
    """The accelerator that is selected, or the CPU.

    Example:
        >>> batch = torch.zeros(2, device=pydist.get_current_device())
    """
    device_type = _device_type()
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.accelerator.current_device_index())


def set_device(local_rank: int | None = None) -> torch.device:
    """Make a local rank's device the current one, and return it.

    Args:
        local_rank: By default this process's.

    Raises:
        PydistError: Where `get_device` would.

    Example:
        >>> pydist.set_device() == pydist.get_current_device()
        True
    """
    device = get_device(local_rank)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return device


def device_identity(device: torch.device) -> str:
    """A text that is equal for processes on one accelerator, whatever number each knows it by."""
    if device.type == "cpu":
        return f"{host_identity()} cpu"
    # Not every kind of accelerator describes its devices, or gives them a UUID.
    get_properties = getattr(get_device_module(), "get_device_properties", None)
    uuid = getattr(get_properties(device), "uuid", None) if get_properties else None
    return str(uuid) if uuid else f"{host_identity()} {device}"


def is_rocm() -> bool:
    """Whether torch was built for AMD GPUs, which it also calls cuda.

    Example:
        >>> mask = "HIP_VISIBLE_DEVICES" if pydist.is_rocm() else "CUDA_VISIBLE_DEVICES"
    """
    return torch.version.hip is not None


def _ask_nvml() -> int:
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    count = ctypes.c_uint()
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value


def _ask_procfs() -> int:
    return len(list(_NVIDIA_GPUS.iterdir()))


def _ask_nvidia_smi() -> int:
    return count_nvidia_gpus(subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=30))


def _ask_kfd() -> int:
    """Count the GPUs that AMD's kernel driver lists."""
    return count_kfd_gpus(path.read_text() for path in _KFD_NODES.glob("*/properties"))


def get_physical_device_count() -> int:
    """The machine's GPUs, whatever `*_VISIBLE_DEVICES` hides, without starting their runtime.

    Where no NVIDIA or AMD driver answers, this is the visible count.

    Example:
        >>> hidden = pydist.get_physical_device_count() - pydist.get_device_count()
    """
    ways_to_ask = [_ask_kfd] if is_rocm() else [_ask_nvml, _ask_procfs, _ask_nvidia_smi]
    for ask in ways_to_ask:
        with suppress(OSError, subprocess.SubprocessError):
            count = ask()
            if count:
                return count
    return get_device_count()


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Wait for all work on a device.

    Args:
        device: By default the current one. The CPU needs no wait.

    Example:
        >>> pydist.synchronize()
    """
    on_cpu = isinstance(device, torch.device | str) and torch.device(device).type == "cpu"
    if not on_cpu and _device_type() != "cpu":
        torch.accelerator.synchronize(device)


def time_synchronize() -> float:
    """`time.perf_counter()`, once the current device is idle.

    Example:
        >>> began = pydist.time_synchronize()
        >>> seconds = pydist.time_synchronize() - began
    """
    synchronize()
    return time.perf_counter()


def _call_if_present(name: str) -> None:
    """Call a function that only some kinds of accelerator have."""
    function = getattr(get_device_module(), name, None)
    if function:
        function()


def empty_cache() -> None:
    """Return the device memory that torch has cached but does not use.

    Example:
        >>> pydist.empty_cache()
    """
    _call_if_present("empty_cache")


def ipc_collect() -> None:
    """Free device memory that was shared with processes that have let go of it.

    Example:
        >>> pydist.ipc_collect()
    """
    _call_if_present("ipc_collect")


def gc_collect() -> None:
    """Collect Python's garbage, then return the device memory that this frees.

    Example:
        >>> pydist.gc_collect()
    """
    gc.collect()
    empty_cache()


def get_max_reserved_memory() -> float:
    """The peak GiB reserved on this process's devices together; 0 where that is unknown.

    Example:
        >>> metrics = {"peak GiB": pydist.get_max_reserved_memory()}
    """
    peak_bytes_of = getattr(get_device_module(), "max_memory_reserved", None)
    if peak_bytes_of is None:
        return 0.0
    total_bytes = sum(peak_bytes_of(index) for index in range(get_device_count()))
    return float(total_bytes) / 2**30
