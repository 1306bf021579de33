"""Keeps most of a delta run's pages off the bus between a GPU and the host, where they are coded.

A sender compares its new pages with the snapshot's on the card, and fetches only the words that
differ. A receiver keeps a *mirror* of its pages on the host, and fetches only their checksums.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pydist.copy.checksums import LARGEST_WORD_BYTES, checksums
from pydist.copy.memory import Memory, as_array
from pydist.copy.scratch import Scratch
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Views, indices_by_key
from pydist.core.planning.pages import Page, PageKey
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.codec import CompiledCopy, Encoder
from pydist.reshard.codecs.snapshot import Bytes, Snapshot

_WORD_BYTES = 8
_MOST_DIFFERING_SHARE = 1 / 8
"""A word that differs costs 16 bytes to fetch from a GPU, so above this the pages come whole."""


class PageDifference(NamedTuple):
    """The 8-byte words in which a new page differs from the old one."""

    old: Bytes
    positions: NDArray[np.int64] | slice
    words: NDArray[np.int64]

    def rebuild(self, buffer: Memory) -> None:
        """Put the new page in a buffer on the host."""
        page = as_array(buffer.tensors[0])
        page[: len(self.old)] = self.old
        page.view(np.int64)[self.positions] = self.words


class GpuComparer:
    """Compares a sender's pages with its snapshot on a GPU, a batch at a time.

    A *batch* is pages that follow one another in the snapshot, and it lies alike on the card.
    """

    def __init__(
        self,
        pages: Mapping[PageKey, Page],
        snapshot: Snapshot[PageKey],
        encoder: Encoder,
        device: torch.device,
        batch_bytes: int,
    ) -> None:
        self._pages = pages
        self._snapshot = snapshot
        self._encoder = encoder
        self._device = device
        self._batch_bytes = batch_bytes
        self._readers: dict[tuple[PageKey, ...], CompiledCopy] = {}

    def _end_of(self, key: PageKey) -> int:
        return round_up(self._snapshot.begin_of(key) + self._pages[key].nbytes, _WORD_BYTES)

    def _batches(self, keys: Sequence[PageKey]) -> Iterator[tuple[PageKey, ...]]:
        batch: list[PageKey] = []
        for leg, number in keys:
            if batch:
                nbytes = self._end_of((leg, number)) - self._snapshot.begin_of(batch[0])
                if batch[-1] != (leg, number - 1) or nbytes > self._batch_bytes:
                    yield tuple(batch)
                    batch = []
            batch.append((leg, number))
        if batch:
            yield tuple(batch)

    def _reader(self, batch: tuple[PageKey, ...], memories: tuple[Memory, Memory]) -> CompiledCopy:
        """The copy of a batch's new values out of the source."""
        if batch not in self._readers:
            sides = []
            for key in batch:
                page = self._pages[key]
                packed = Views(page.packed.rows.copy())
                packed.offset[:] += self._snapshot.begin_of(key) - self._snapshot.begin_of(batch[0])
                sides.append([page.live, packed, *page.places])
            views = [Views.join(side) for side in zip(*sides, strict=True)]
            self._readers[batch] = self._encoder.reader(views, memories, CAST)
        return self._readers[batch]

    def compare(self, keys: Sequence[PageKey], source: Memory) -> Iterator[PageDifference]:
        """How each of those pages differs. The GPU's memory is taken only while this runs."""
        for batch in self._batches(keys):
            begins = [self._snapshot.begin_of(key) for key in batch]
            old = torch.from_numpy(self._snapshot.array[begins[0] : self._end_of(batch[-1])])
            new = torch.zeros_like(old, device=self._device)  # As the gaps between pages are.
            buffer = Memory([new], streamed=False)
            self._reader(batch, (source, buffer)).run(source, buffer)

            words = new.view(torch.int64)
            differs = words != old.to(self._device).view(torch.int64)
            firsts = (np.array(begins) - begins[0]) // _WORD_BYTES
            olds = map(self._snapshot.data, batch)
            if differs.count_nonzero() > _MOST_DIFFERING_SHARE * differs.numel():
                pages = np.split(words.cpu().numpy(), firsts[1:])
                yield from map(PageDifference, olds, (slice(len(page)) for page in pages), pages)
                continue

            # Fetch the positions and the values in one copy, and then divide them among the pages.
            differing = differs.nonzero()[:, 0]
            positions, values = torch.stack([differing, words[differing]]).cpu().numpy()
            bounds = positions.searchsorted(firsts[1:])
            by_page = map(np.subtract, np.split(positions, bounds), firsts)
            yield from map(PageDifference, olds, by_page, np.split(values, bounds))


class HostMirror:
    """A receiver's pages as it has last seen them. Only its checksum shows that a page still is."""

    def __init__(self, pages: Mapping[PageKey, Page], scratch: Scratch) -> None:
        self._pages = pages
        self._scratch = scratch
        self.snapshot = Snapshot({key: page.nbytes for key, page in pages.items()})
        self.nbytes = len(self.snapshot.array)

    def put(self, key: PageKey, buffer: Bytes) -> None:
        """Take a page's values from the start of a buffer."""
        self.snapshot.data(key)[:] = buffer[: self._pages[key].nbytes]

    def current(self, keys: Sequence[PageKey], target: Memory) -> set[PageKey]:
        """Those of some pages that the destination holds as the mirror does."""
        if not keys:
            return set()
        pages = [self._pages[key] for key in keys]
        live = Views.join([page.live for page in pages])
        firsts = np.concatenate([page.packed.offset for page in pages])
        of_boxes = checksums(live, target, live.dtype, live.dtype, self._scratch, firsts=firsts)
        box_counts = np.array([len(page.live) for page in pages])
        held = np.add.reduceat(of_boxes, np.cumsum(box_counts) - box_counts).view(np.uint64)

        spans = np.array(
            [(self.snapshot.begin_of(key), self._pages[key].nbytes, 0) for key in keys]
        )
        word_sizes = np.minimum([page.form[0] for page in pages], LARGEST_WORD_BYTES)
        mirrored = np.empty_like(held)
        for word_bytes, rows in indices_by_key(word_sizes):
            mirrored[rows] = self.snapshot.digests(spans[rows], word_bytes)
        return {key for key, is_same in zip(keys, held == mirrored, strict=True) if is_same}
