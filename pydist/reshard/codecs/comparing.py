"""Compares pages with a snapshot on a GPU, so that only what differs comes to the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.copy.memory import Memory, as_array

_MOST_PAGES = 16
_MOST_SHARE = 1 / 8
"""Of the words that may differ. Each costs 16 bytes, so with more the pages come whole."""


class Difference(NamedTuple):
    positions: NDArray[np.int64] | slice
    words: NDArray[np.int64]

    def rebuild(self, old: Tensor, buffer: Memory) -> None:
        """Put the new page in a buffer on the host."""
        page = as_array(buffer.tensors[0])
        page[: len(old)] = as_array(old)
        page.view(np.int64)[self.positions] = self.words


class Comparer:
    def __init__(self, device: torch.device, page_bytes: int, staging_bytes: int) -> None:
        self.size = max(min(_MOST_PAGES, staging_bytes // (16 * page_bytes)), 1)
        """How many pages it takes at a time."""
        self._new, self._old = torch.zeros(
            2, self.size, page_bytes, dtype=torch.uint8, device=device
        )
        self.buffers = [Memory([page], streamed=False) for page in self._new]

    def compare(
        self, pages: Sequence[tuple[Callable[[Memory], object], Tensor]]
    ) -> list[Difference]:
        """Each page is what fills a buffer with its new values, and its old ones on the host."""
        new, old = self._new[: len(pages)], self._old[: len(pages)]
        for number, (read, held) in enumerate(pages):
            read(self.buffers[number])
            old[number, : len(held)].copy_(held, non_blocking=True)
            if len(held) < old.shape[1]:
                old[number, len(held) :].copy_(new[number, len(held) :])
        words = new.view(torch.int64)
        differs = words != old.view(torch.int64)
        if differs.count_nonzero() > _MOST_SHARE * differs.numel():
            return [Difference(slice(None), page) for page in words.cpu().numpy()]
        at = differs.view(-1).nonzero()[:, 0]
        places, values = torch.stack([at, words.view(-1)[at]]).cpu().numpy()
        bounds = places.searchsorted(np.arange(1, len(pages)) * words.shape[1])
        parts = np.split(places % words.shape[1], bounds), np.split(values, bounds)
        return list(map(Difference, *parts))
