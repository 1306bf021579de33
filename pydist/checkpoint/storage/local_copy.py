"""Whole tensors on the host, brought to a published version and checked against its digests."""

import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist import _native
from pydist.checkpoint.formats.versions import Manifest, Part, Parts, bytes_in, records_in
from pydist.checkpoint.storage.history import History
from pydist.checkpoint.storage.store import Read
from pydist.copy.memory import DTYPES, as_array
from pydist.core.dtypes import CODES
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.patches import Bytes, digest_of

_BATCH_BYTES = 256 << 20
_MAP_NORESERVE = 0x4000


def tensor_digest(data: Bytes) -> str:
    return f"{digest_of(data):016x}"


def patch_tensor(data: Bytes, patch: memoryview, dtype: str) -> None:
    """After an error the bytes mean nothing."""
    for place, new in records_in(patch, len(data)):
        if len(new) == len(page := data[place]):
            page.data[:] = new
        else:
            _native.apply_patch(page, new, form_of(CODES[dtype]))


class _Step(NamedTuple):
    """One version's parts, each with its file, by tensor."""

    parts: Mapping[int, tuple[str, Part]]
    nbytes: int

    @classmethod
    def of(cls, manifest: Manifest, parts: Parts | None) -> "_Step":
        files = ((f"{manifest.folder}/{name}", its) for name, its in (parts or {}).items())
        return cls({x.tensor: (key, x) for key, its in files for x in its}, bytes_in(parts))


class HostModel:
    """It has addresses for all of a model, and takes memory only for the tensors in use."""

    def __init__(self, history: History, headers: Headers) -> None:
        self._history, self.headers = history, dict(sorted(headers.items()))
        self.numbers = {name: number for number, name in enumerate(self.headers)}
        self._at: dict[str, Manifest] = {}
        """The version that each tensor has been proven to hold."""
        self._spans, end = dict[str, tuple[int, int]](), 0
        for name, (shape, dtype) in self.headers.items():
            self._spans[name] = end, torch.Size(shape).numel() * DTYPES[CODES[dtype]].itemsize
            end = round_up(sum(self._spans[name]), mmap.PAGESIZE)
        try:
            self._map = mmap.mmap(-1, end or 1, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, OverflowError) as error:
            raise PydistError(f"there is no room for a model of {end} bytes: {error}") from None
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)

    def data(self, name: str) -> Bytes:
        return as_array(self._bytes.narrow(0, *self._spans[name]))

    def tensor(self, name: str) -> Tensor:
        shape, dtype = self.headers[name]
        return self._bytes.narrow(0, *self._spans[name]).view(DTYPES[CODES[dtype]]).view(shape)

    def holds(self, name: str) -> bool:
        return name in self._at

    def drop(self, name: str, but: range = range(0)) -> None:
        """Give a tensor's memory back, except that of some rows."""
        self._at.pop(name, None)
        (begin, size), page = self._spans[name], mmap.PAGESIZE
        row = size // max((*self.headers[name][0], 1)[0], 1)
        kept = but.start * row // page * page, round_up(but.stop * row, page)
        for low, high in ((0, kept[0]), (kept[1], size)):
            if low < high:
                self._map.madvise(mmap.MADV_DONTNEED, begin + low, high - low)

    def batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        batch, total = list[str](), 0
        for name in names:
            if batch and total + self._spans[name][1] > _BATCH_BYTES:
                yield batch
                batch, total = [], 0
            batch.append(name)
            total += self._spans[name][1]
        if batch:
            yield batch

    def _steps(self, held: Manifest | None, wanted: Manifest) -> list[_Step]:
        """By patches from what is held, unless one is gone or an anchor would be less to read."""
        first, *rest = self._history.from_anchor(wanted)
        assert first.anchor is not None
        if first.anchor.headers != self.headers:
            raise PydistError(f"version {wanted.version} has other tensors than the one before")
        onward = [x for x in rest if not held or x.number > held.number]
        if held and any(x.folder == held.folder for x in (first, *rest)):
            return [_Step.of(x, x.patch) for x in onward]
        whole, earlier = _Step.of(first, first.anchor.parts), list[_Step]()
        with suppress(PydistError):
            while held and first.number > held.number and first.patch is not None:
                earlier.insert(0, _Step.of(first, first.patch))
                if sum(step.nbytes for step in earlier) > whole.nbytes:
                    break
                if first.base == held.folder:
                    return [*earlier, *(_Step.of(x, x.patch) for x in rest)]
                first = self._history.base_of(first)
        return [whole, *(_Step.of(x, x.patch) for x in rest)]

    def _finish(self, name: str, key: str, part: Part, into: memoryview) -> None:
        data = self.data(name)
        with suppress(PydistError):
            if part.nbytes < len(data):
                patch_tensor(data, into, self.headers[name][1])
            if tensor_digest(data) == part.digest:
                return
        path = self._history.store.path(key)
        raise PydistError(f"{path} has been altered: it gives {name} the wrong digest")

    def _take(self, step: _Step, names: Sequence[str]) -> None:
        jobs = []
        for name in names:
            if found := step.parts.get(self.numbers[name]):
                (key, part), data = found, self.data(name)
                if part.nbytes > len(data):
                    raise PydistError(f"{self._history.store.path(key)} has too much for {name}")
                into = data if part.nbytes == len(data) else np.empty(part.nbytes, np.uint8)
                jobs.append((name, key, part, into.data))
        self._history.store.fill(Read(key, x.offset_bytes, into) for _, key, x, into in jobs)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(lambda job: self._finish(*job), jobs))

    def bringing(self, names: Collection[str], wanted: Manifest) -> Iterator[list[str]]:
        """Yields each batch once it is right. After an error, a next call reads only the rest."""
        alike: dict[str | None, list[str]] = {}
        for name in names:
            alike.setdefault(self._at[name].folder if name in self._at else None, []).append(name)
        for its in alike.values():
            steps = self._steps(self._at.get(its[0]), wanted)
            for batch in self.batches(its):
                for name in batch:
                    self._at.pop(name, None)
                for step in steps:
                    self._take(step, batch)
                self._at |= dict.fromkeys(batch, wanted)
                yield batch

    def bring(self, names: Collection[str], wanted: Manifest) -> None:
        list(self.bringing(names, wanted))
