"""Writes single words into live tensors, where they lie."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.copy.kernels import kernels_for
from pydist.copy.memory import CPU, Memory
from pydist.copy.table import has_engine
from pydist.core.geometry.series import one_by_one
from pydist.core.geometry.views import Ints, Views

_WORDS_A_LAUNCH = 1 << 18


class Changes(NamedTuple):
    positions: NDArray[np.uint32]
    """Ascending, among the words of some views laid end to end."""
    values: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.values.nbytes


class Target(NamedTuple):
    """Views that single words can be written into."""

    rows: Ints
    device: torch.device


def target_of(views: Views, word_bytes: int, memory: Memory) -> Target | None:
    buffers, (devices, on) = one_by_one(views)[0].buffer, memory.device_numbers
    is_plain = not memory.spans.is_strided[buffers].any() and np.ptp(on[buffers]) == 0
    if is_plain and has_engine(device := devices[on[buffers[0]]]):
        return Target(views.as_bytes(word_bytes), device)
    return None


def _launch(device: torch.device, parts: list[tuple[Ints, NDArray[Any]]]) -> None:
    if (kernels := kernels_for(device)) is None:
        raise RuntimeError(f"pydist's kernels have been given up on {device}")
    addresses, values = (np.concatenate(each) for each in zip(*parts, strict=True))
    there = (torch.from_numpy(x).to(device) for x in (addresses, values.view(np.uint8)))
    kernels.scatter(*there)


def scatter(work: Iterable[tuple[Target, Changes]], memory: Memory) -> None:
    waiting: dict[tuple[torch.device, int], list[tuple[Ints, NDArray[Any]]]] = {}
    for (rows, device), (positions, values) in work:
        size = values.itemsize
        if device == CPU:
            _native.scatter(rows, positions, values.view(np.uint8), memory.on_host)
            continue
        buffer, offset = _native.locate(rows, positions, size, memory.sizes).T
        parts = waiting.setdefault((device, size), [])
        parts.append((memory.spans.begins[buffer].astype(np.int64) + offset, values))
        if sum(len(addresses) for addresses, _ in parts) >= _WORDS_A_LAUNCH:
            _launch(device, waiting.pop((device, size)))
    for (device, _), parts in waiting.items():
        _launch(device, parts)
