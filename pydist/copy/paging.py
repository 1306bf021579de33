"""Sources whose bytes come from afar, and must be fetched just before they are copied.

Such a source has addresses for all its tensors, and memory only for the *spans* of addresses that
are held. The views that a copy reads say which spans it needs, so that a load fetches only its
rank's bytes, and holds only a few rounds of them at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import numpy as np
from torch import Tensor

from pydist.copy.memory import Memory
from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints, Views, repeat_with_index, split_series

_LEAST_SKIPPED_BYTES = 64 << 10
"""A view's rows are fetched one by one if so much lies between them, and else with the gaps."""


class Pager(Protocol):
    """Gives a source's addresses their contents. Spans have a begin and an end in each row."""

    def requests_for(self, addresses: Ints) -> list[Callable[[], None]]:
        """Begin to hold spans. They are filled once these calls and all earlier ones have ended."""

    def fetch(self, addresses: Ints) -> None:
        """Hold spans, and wait until they are filled."""

    def release(self, addresses: Ints) -> None:
        """Stop holding these very spans."""

    def holding(self, views: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Hold all of some tensors for as long as a block runs."""


def spans_read(views: Views, memory: Memory) -> Ints:
    """Spans of addresses that have all the bytes of some views of `memory`."""
    views = views[np.asarray(views.numel > 0)]
    if not len(views):
        return np.empty((0, 2), np.int64)
    (views,) = split_series(views)
    views, _ = memory.locate(views, views)
    begins = memory.spans.begins[views.buffer].astype(np.int64) + views.offset

    # From here on, each view's dims go from the longest step to the shortest.
    steps = np.where(views.shape > 1, views.strides, 0)
    order = np.argsort(-steps, axis=1, kind="stable")
    steps = np.take_along_axis(steps, order, axis=1)
    sizes = np.take_along_axis(views.shape, order, axis=1)
    lengths = ((sizes - 1) * steps).sum(axis=1) + ITEMSIZES[views.dtype]

    for dim in range(sizes.shape[1]):
        row_lengths = lengths - (sizes[:, dim] - 1) * steps[:, dim]
        is_split = steps[:, dim] - row_lengths >= _LEAST_SKIPPED_BYTES
        view, row = repeat_with_index(np.where(is_split, sizes[:, dim], 1))
        begins = begins[view] + row * steps[view, dim]
        lengths = np.where(is_split, row_lengths, lengths)[view]
        steps = steps[view]
        sizes = sizes[view]
    return np.column_stack([begins, begins + lengths])


def covered_bytes(spans: Ints) -> int:
    """The number of addresses that lie in any of the spans."""
    spans = spans[np.argsort(spans[:, 0])]
    ends = np.maximum.accumulate(spans[:, 1])
    begins = spans[:, 0].copy()
    begins[1:] = np.maximum(begins[1:], ends[:-1])
    return int((ends - begins).sum())


@contextmanager
def holding_views(pager: Pager | None, views: Iterable[Views], memory: Memory) -> Iterator[None]:
    """Hold what some views read for as long as the block runs. With no pager, all is in memory."""
    if pager is None:
        yield
        return
    spans = np.concatenate([spans_read(part, memory) for part in views])
    try:
        pager.fetch(spans)
        yield
    finally:
        pager.release(spans)
