"""Writes single words into live tensors, where they lie.

This is how a patch reaches the weights. Rust writes the words on the CPU. For a GPU, Rust only
finds their addresses, and a kernel writes many patches' words in one launch.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.copy.kernels import kernels_for
from pydist.copy.memory import CPU, Memory
from pydist.copy.table import has_engine
from pydist.core.geometry.views import Ints, Views, split_series

_MOST_BYTES_PER_WORD = 16
"""Its address and its value."""
_AddressedWords: TypeAlias = tuple[Ints, NDArray[Any]]
"""Addresses on a GPU, and the word to write at each."""


class Changes(NamedTuple):
    """New values for some of the words of a `ScatterTarget`."""

    positions: NDArray[np.uint32]
    """Ascending, among the words of some views laid end to end."""
    values: NDArray[Any]

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.values.nbytes


class ScatterTarget(NamedTuple):
    """Views that single words can be written into."""

    rows: Ints
    device: torch.device


def target_of(views: Views, word_bytes: int, memory: Memory) -> ScatterTarget | None:
    """The views as a target, or None unless their tensors are contiguous and on one engine."""
    buffers = split_series(views)[0].buffer
    devices, device_of = memory.device_numbers
    if memory.spans.is_strided[buffers].any() or np.ptp(device_of[buffers]) != 0:
        return None
    device = devices[device_of[buffers[0]]]
    if not has_engine(device):
        return None
    return ScatterTarget(views.as_bytes(word_bytes), device)


def _launch(device: torch.device, parts: list[_AddressedWords]) -> None:
    kernels = kernels_for(device)
    if kernels is None:
        raise RuntimeError(f"pydist's kernels have been given up on {device}")
    addresses = np.concatenate([addresses for addresses, _ in parts])
    values = np.concatenate([values for _, values in parts]).view(np.uint8)
    kernels.scatter(torch.from_numpy(addresses).to(device), torch.from_numpy(values).to(device))


def scatter(
    work: Iterable[tuple[ScatterTarget, Changes]], memory: Memory, batch_bytes: int
) -> None:
    """Write each set of changes into its views of `memory`. A GPU gets them a batch at a time."""
    # The words that wait for a launch, by device and size.
    waiting: dict[tuple[torch.device, int], list[_AddressedWords]] = {}
    for (rows, device), (positions, values) in work:
        if device == CPU:
            _native.scatter(rows, positions, values.view(np.uint8), memory.on_host)
            continue
        word_bytes = values.itemsize
        buffer, offset = _native.locate(rows, positions, word_bytes, memory.sizes).T
        parts = waiting.setdefault((device, word_bytes), [])
        parts.append((memory.spans.begins[buffer].astype(np.int64) + offset, values))
        if sum(len(addresses) for addresses, _ in parts) * _MOST_BYTES_PER_WORD >= batch_bytes:
            _launch(device, waiting.pop((device, word_bytes)))
    for (device, _), parts in waiting.items():
        _launch(device, parts)
