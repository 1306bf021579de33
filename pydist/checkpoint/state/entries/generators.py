"""Gets and sets the global random generators, and seeds new streams in a saved one's form.

A *stream* is one generator's state. The global generators are several streams by name, and so is
Megatron's tracker.
"""

import copy
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

HOST_STREAMS = frozenset(["cpu", "numpy", "random"])
"""The names of the global streams that every rank has."""
_LONE_STREAM = ""
"""The name of a lone generator's stream."""


def accelerators_of(tensors: Iterable[Tensor], *, may_start: bool) -> dict[str, torch.device]:
    """The devices on which this rank draws numbers, by names that hold for any device's index.

    They are the devices of `tensors`, or else the current device. `may_start` says whether the
    current device counts even if the process has not initialised it yet.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {}
    devices = {tensor.device for tensor in tensors if tensor.device.type == accelerator.type}
    if not devices:
        backend = torch.get_device_module(accelerator)
        is_idle = hasattr(backend, "is_initialized") and not backend.is_initialized()
        if is_idle and not may_start:
            return {}
        devices = {torch.device(accelerator.type, torch.accelerator.current_device_index())}

    # They are called "cuda", "cuda.1" and so on, whichever devices they are.
    first, *others = sorted(devices, key=lambda device: device.index or 0)
    named = {first.type: first}
    for number, device in enumerate(others, 1):
        named[f"{first.type}.{number}"] = device
    return named


def global_streams(accelerators: Mapping[str, torch.device]) -> dict[str, Any]:
    """The states of torch's, numpy's and Python's global generators."""
    # Python's 625 numbers are packed much faster as one array.
    version, words, next_gauss = random.getstate()
    streams = {
        "cpu": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "random": (version, np.array(words, np.uint32), next_gauss),
    }
    for name, device in accelerators.items():
        streams[name] = torch.get_device_module(device).get_rng_state(device)
    return streams


def _set_host_streams(
    streams: Mapping[str, Any], of_torch: torch.Generator, of_numpy: Any, of_python: Any
) -> None:
    if "cpu" in streams:
        of_torch.set_state(streams["cpu"])
    if "numpy" in streams:
        of_numpy.set_state(streams["numpy"])
    if "random" in streams:
        version, words, next_gauss = streams["random"]
        of_python.setstate((version, tuple(map(int, words)), next_gauss))


def try_global_streams(streams: Mapping[str, Any]) -> None:
    """Raise whatever `set_global_streams` would raise on the host, and change nothing."""
    bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    of_numpy = np.random.RandomState(copy.deepcopy(bit_generator))
    _set_host_streams(streams, torch.Generator(), of_numpy, random.Random(0))


def set_global_streams(
    streams: Mapping[str, Any], accelerators: Mapping[str, torch.device]
) -> None:
    """Set those of the global generators that `streams` has a state for."""
    _set_host_streams(streams, torch.default_generator, np.random, random)
    for name, device in accelerators.items():
        if name in streams:
            torch.get_device_module(device).set_rng_state(streams[name], device)


def split_streams(state: Any) -> dict[str, Any]:
    """A generator's state as streams by name."""
    # The state of one numpy generator is a mapping too.
    has_several = isinstance(state, Mapping) and "bit_generator" not in state
    return dict(state) if has_several else {_LONE_STREAM: state}


def join_streams(streams: dict[str, Any]) -> Any:
    """The inverse of `split_streams`."""
    return streams.get(_LONE_STREAM, streams)


def seeded_like(stream: Any, seed: int) -> Any | None:
    """The start of a new stream for the same kind of generator, or None if that is unknown."""
    if isinstance(stream, Tensor):
        is_for_cpu = stream.shape == torch.get_rng_state().shape
        device = "cpu" if is_for_cpu else torch.accelerator.current_accelerator()
        return torch.Generator(device).manual_seed(seed).get_state()
    if isinstance(stream, Mapping) and hasattr(np.random, str(stream.get("bit_generator"))):
        return getattr(np.random, stream["bit_generator"])(seed).state
    if isinstance(stream, tuple) and stream[0] == "MT19937":
        return np.random.RandomState(np.random.MT19937(seed)).get_state()
    if isinstance(stream, tuple) and stream[0] == random.Random.VERSION:
        return random.Random(seed).getstate()
    return None
