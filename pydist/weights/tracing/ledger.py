"""Where the elements of each storage came from. Views need no entry: their strides say which."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.core.geometry.runs import Run, chain, run_of, without


class Origin(NamedTuple):
    names: tuple[str, ...] = ()
    """The checkpoint's tensors that went into it. With none, it is zeros or a constant."""
    fault: str | None = None
    """What was done to it, if it is no plain copy."""
    casts: frozenset[torch.dtype] = frozenset()
    is_zero: bool = False


ZERO, CONSTANT = Origin(is_zero=True), Origin()


class Write(NamedTuple):
    origin: Origin
    run: Run


def key_of(tensor: Tensor) -> int:
    """Not the address, which is zero for every meta tensor."""
    return int(tensor.untyped_storage()._cdata)


def between(src: Tensor, dst: Tensor) -> Run:
    """The run of `dst.copy_(src)`, from one storage to the other."""
    dims = zip(dst.shape, src.stride(), dst.stride(), strict=True)
    return run_of(int(src.storage_offset()), int(dst.storage_offset()), dims)


def _present(tensor: Tensor, run: Run) -> Origin:
    """What a storage really holds where a run reads it. On meta that is nothing, so zeros serve."""
    if tensor.is_meta:
        return ZERO
    sizes, steps, _ = zip((1, 1, 1), *run.dims, strict=True)
    values = tensor.detach().as_strided((*sizes, 1), (*steps, 1), run.src)
    return CONSTANT if values.view(torch.uint8).any() else ZERO


def _leaves_in_place(run: Run, end: int) -> bool:
    """Whether it takes every element before `end` to the same place."""
    is_line = len(run.dims) == 1 and run.dims[0][1:] == (1, 1)
    return is_line and run.src == run.dst == 0 and end <= run.dims[0][0]


class Ledger:
    """One storage. Its entries never overlap."""

    def __init__(self, owner: Tensor) -> None:
        self.owner = owner
        """Keeps the storage alive, so that its key is not used again."""
        self.entries: list[Write] = []
        self._spans: list[tuple[int, int]] = []
        self._end = 0

    @property
    def names(self) -> set[str]:
        return {name for entry in self.entries for name in entry.origin.names}

    def add(self, entries: Iterable[Write]) -> None:
        """For places that nothing has written yet."""
        for entry in entries:
            self.entries.append(entry)
            self._spans.append((entry.run.dst, entry.run.dst_end))
            self._end = max(self._end, self._spans[-1][1])

    def _near(self, low: int, high: int) -> list[int]:
        spans = self._spans if low < self._end else ()
        return [at for at, (begin, end) in enumerate(spans) if begin < high and low < end]

    def clear(self, place: Run) -> None:
        for at in reversed(self._near(place.dst, place.dst_end)):
            (origin, run), _ = self.entries.pop(at), self._spans.pop(at)
            self.add(Write(origin, rest) for rest in without(run, place))

    def written(self, view: Run) -> list[Write]:
        """The entries that a view reads, led on to its destination."""
        if len(self.entries) == 1 and view.reads_once:  # Usually one stored tensor, as it is.
            origin, run = self.entries[0]
            if _leaves_in_place(run, view.src + sum((n - 1) * at for n, at, _ in view.dims) + 1):
                return [Write(origin, view)]
        if _leaves_in_place(view, self._end):
            return list(self.entries)
        once = view._replace(dims=tuple(dim for dim in view.dims if dim[1]))
        near = [self.entries[at] for at in self._near(view.src, once.reversed.dst_end)]
        if not once.reads_once:
            return [Write(changed(near, "an overlapping view"), view)] if near else []
        repeats = [dim for dim in view.dims if not dim[1]]
        return [
            Write(origin, run_of(part.src, part.dst, [*part.dims, *repeats]) if repeats else part)
            for origin, run in near
            for part in chain(run, once)
        ]

    def read(self, view: Run) -> list[Write]:
        """The same, and then what the storage itself holds wherever nothing was written."""
        entries = self.written(view)
        rest = [view] * (sum(entry.run.numel for entry in entries) < view.numel)
        for entry in entries if rest else ():
            rest = [part for run in rest for part in without(run, entry.run)]
        return entries + [Write(_present(self.owner, run), run) for run in rest]


def changed(entries: Sequence[Write], fault: str) -> Origin:
    """The origin of values that were computed from others."""
    names = dict.fromkeys(name for entry in entries for name in entry.origin.names)
    earlier = next((entry.origin.fault for entry in entries if entry.origin.fault), None)
    return Origin(tuple(names), earlier or fault) if names else CONSTANT
