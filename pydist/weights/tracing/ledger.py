"""Where the elements of each storage came from. Views need no entry: their strides say which.

This code is hot: it runs for every write of a loader.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.core.geometry.strided_copy import StridedCopy, chain, strided_copy, without


class ValueOrigin(NamedTuple):
    """Where some values came from, and what was done to them on their way."""

    names: tuple[str, ...] = ()
    """The checkpoint's tensors that went into them. With none, they are zeros or a constant."""
    fault: str | None = None
    """What was done to them, if they are no plain copy."""
    casts: frozenset[torch.dtype] = frozenset()
    """The dtypes to which they were cast."""
    is_zero: bool = False


ZERO = ValueOrigin(is_zero=True)
CONSTANT = ValueOrigin()
"""Values other than zeros that owe nothing to the checkpoint."""


class LedgerEntry(NamedTuple):
    """Some elements of a storage, and their origin."""

    origin: ValueOrigin
    copy: StridedCopy
    """From the checkpoint's tensor, if the origin is a plain copy of one, to these elements."""


def key_of(tensor: Tensor) -> int:
    """What tells a tensor's storage from others. Not its address, which is zero on meta."""
    return int(tensor.untyped_storage()._cdata)


def copy_between(src: Tensor, dst: Tensor) -> StridedCopy:
    """What `dst.copy_(src)` does, from one storage to the other."""
    dims = zip(dst.shape, src.stride(), dst.stride(), strict=True)
    return strided_copy(int(src.storage_offset()), int(dst.storage_offset()), dims)


def footprint(tensor: Tensor) -> StridedCopy:
    """The elements of its storage that a tensor covers, as a copy that leaves each in place."""
    return copy_between(tensor, tensor)


def computed_from(entries: Sequence[LedgerEntry], fault: str) -> ValueOrigin:
    """The origin of values that were computed from others. An earlier fault is the one to name."""
    names = dict.fromkeys(name for entry in entries for name in entry.origin.names)
    if not names:
        return CONSTANT
    earlier_faults = (entry.origin.fault for entry in entries if entry.origin.fault)
    return ValueOrigin(tuple(names), next(earlier_faults, fault))


def _origin_of_unwritten(tensor: Tensor, view: StridedCopy) -> ValueOrigin:
    """What a storage really holds where a view reads it. On meta it has nothing, so zeros serve."""
    if tensor.is_meta:
        return ZERO
    # The last dim of size one lets any strides be viewed as bytes.
    sizes = [size for size, _, _ in view.dims]
    steps = [src_step for _, src_step, _ in view.dims]
    values = tensor.detach().as_strided((1, *sizes, 1), (1, *steps, 1), view.src)
    return CONSTANT if values.view(torch.uint8).any() else ZERO


def _leaves_in_place(copy: StridedCopy, end: int) -> bool:
    """Whether a copy takes every element before `end` to the same place."""
    if len(copy.dims) != 1:
        return False
    size, src_step, dst_step = copy.dims[0]
    return src_step == dst_step == 1 and copy.src == copy.dst == 0 and end <= size


class Ledger:
    """The record of one storage. Its entries never overlap.

    A *view* here is a strided copy that reads the storage, and writes somewhere else.

    Attributes:
        owner: A tensor in the storage. It keeps the storage alive, so that its key is not reused.
    """

    def __init__(self, owner: Tensor) -> None:
        self.owner = owner
        self.entries: list[LedgerEntry] = []
        self._spans: list[tuple[int, int]] = []
        """For each entry, the first element that it writes and one past the last."""
        self._end = 0
        """No entry reaches this element."""

    @property
    def names(self) -> set[str]:
        """The checkpoint's tensors that went into this storage."""
        return {name for entry in self.entries for name in entry.origin.names}

    def add(self, entries: Iterable[LedgerEntry]) -> None:
        """Add entries for elements that no other entry has."""
        for entry in entries:
            end = entry.copy.dst_end
            self.entries.append(entry)
            self._spans.append((entry.copy.dst, end))
            self._end = max(self._end, end)

    def clear(self, overwrite: StridedCopy) -> None:
        """Forget the elements that a copy into the storage is about to overwrite."""
        for index in reversed(self._indices_near(overwrite.dst, overwrite.dst_end)):
            origin, copy = self.entries.pop(index)
            del self._spans[index]
            self.add(LedgerEntry(origin, rest) for rest in without(copy, overwrite))

    def written(self, view: StridedCopy) -> list[LedgerEntry]:
        """The parts of entries that a view reads, each led on to the view's destination."""
        # Usually the storage is one of the checkpoint's tensors, as it is.
        if len(self.entries) == 1 and view.reads_once:
            origin, copy = self.entries[0]
            src_end = view.src + 1 + sum((size - 1) * src_step for size, src_step, _ in view.dims)
            if _leaves_in_place(copy, src_end):
                return [LedgerEntry(origin, view)]
        if _leaves_in_place(view, self._end):
            return list(self.entries)

        # A dim with a source step of zero broadcasts. Follow one repeat, and then add those dims.
        broadcast_dims = [dim for dim in view.dims if dim[1] == 0]
        one_repeat = view._replace(dims=tuple(dim for dim in view.dims if dim[1] != 0))
        indices = self._indices_near(view.src, one_repeat.reversed.dst_end)
        near = [self.entries[index] for index in indices]
        if not one_repeat.reads_once:
            return [LedgerEntry(computed_from(near, "an overlapping view"), view)] if near else []

        parts = []
        for origin, copy in near:
            for part in chain(copy, one_repeat):
                if broadcast_dims:
                    part = strided_copy(part.src, part.dst, [*part.dims, *broadcast_dims])
                parts.append(LedgerEntry(origin, part))
        return parts

    def read(self, view: StridedCopy) -> list[LedgerEntry]:
        """All that a view reads: what was `written`, and elsewhere what the storage really has."""
        entries = self.written(view)
        if sum(entry.copy.numel for entry in entries) >= view.numel:
            return entries
        unwritten = [view]
        for entry in entries:
            unwritten = [rest for part in unwritten for rest in without(part, entry.copy)]
        for part in unwritten:
            entries.append(LedgerEntry(_origin_of_unwritten(self.owner, part), part))
        return entries

    def _indices_near(self, low: int, high: int) -> list[int]:
        """The indices of the entries whose spans meet the elements from `low` up to `high`."""
        if low >= self._end:
            return []
        return [i for i, (begin, end) in enumerate(self._spans) if begin < high and low < end]
