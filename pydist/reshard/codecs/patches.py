"""Only what has changed. A sender keeps what it last sent, and a receiver checks each patch.

A patch counts only if it leads from what the receiver really holds to the digest of the sender's
new page. So nothing depends on either end's memory of the past, and nothing can drift.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.scatter import Changes, scatter, target_of
from pydist.copy.scratch import Scratch
from pydist.copy.storage import empty
from pydist.core.errors import PydistError
from pydist.core.planning.pages import Page
from pydist.core.planning.parcels import Entry
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.codec import Encoding
from pydist.reshard.codecs.comparing import Comparer
from pydist.reshard.codecs.run_tensors import device_for_own

T = TypeVar("T")
Bytes: TypeAlias = NDArray[np.uint8]
PageKey: TypeAlias = tuple[int, int]
"""A leg, and a page of it."""
_Job: TypeAlias = tuple[Callable[[Memory], object], Callable[[Bytes], T]]
"""One fills a buffer with a page, and the other then works on it."""


def digest_of(page: Bytes) -> int:
    even = len(page) // 4 * 4
    return (_native.digest(page[:even], 4, 0) + _native.digest(page[even:], 1, even)) % (1 << 64)


def _words(page: Bytes, size: int) -> NDArray[np.unsignedinteger]:
    return page.view(f"u{size}")


class Workbench:
    """A page's worth of host memory for each of the codec's threads."""

    def __init__(self, page_bytes: int, staging_bytes: int) -> None:
        count = min(torch.get_num_threads(), staging_bytes // (32 * page_bytes))
        pages = torch.empty((max(count, 1), page_bytes), dtype=torch.uint8, device=CPU)
        self.page_bytes, self.staging_bytes = page_bytes, staging_bytes
        self.buffers = [Memory([page], streamed=False) for page in pages]
        self._arrays = list(map(as_array, pages))
        self.nbytes, self.spare_bytes = pages.nbytes, staging_bytes // 4
        """Its own, and what each end may spend on remembering changes."""

    def run(self, jobs: Iterable[_Job[T]]) -> Iterator[T]:
        """Buffers are filled in this thread, and so on its CUDA streams."""
        pending, count = deque[Future[T]](), len(self.buffers)
        with ThreadPoolExecutor(count) as pool:
            for number, (fill, work) in enumerate(jobs):
                if len(pending) == count:
                    yield pending.popleft().result()
                fill(self.buffers[number % count])
                if count == 1:
                    yield work(self._arrays[0])
                else:
                    pending.append(pool.submit(work, self._arrays[number % count]))
            yield from (each.result() for each in pending)


class Snapshot:
    """What a sender's receivers should hold. It begins as zeros."""

    def __init__(self, pages: Mapping[PageKey, Page]) -> None:
        self._pages = pages
        sizes = [-(-page.nbytes // 64) * 64 for page in pages.values()]
        parts = empty(sum(sizes), torch.uint8, CPU).zero_().split(sizes) if sizes else ()
        self.held = {key: x[: pages[key].nbytes] for key, x in zip(pages, parts, strict=True)}
        self.nbytes = sum(map(len, self.held.values()))
        self.changed_bytes = 0
        """Since the last `rewind`."""
        self._undo: list[tuple[PageKey, Changes]] = []

    def compile(self, encoding: Encoding, source: Memory, bench: Workbench) -> None:
        self._bench, self._device = bench, device_for_own(source)
        buffer = (comparer.buffers if (comparer := self._comparer()) else bench.buffers)[0]
        self._readers = {
            key: encoding.reader([x.live, x.packed, *x.places], (source, buffer), CAST)
            for key, x in self._pages.items()
        }

    def _comparer(self) -> Comparer | None:
        """It is made anew for each use, so that no memory of the GPU's stays taken."""
        if self._device == CPU or not self._pages:
            return None
        return Comparer(self._device, self._bench.page_bytes, self._bench.staging_bytes)

    def _jobs(
        self, keys: list[PageKey], source: Memory
    ) -> Iterator[_Job[tuple[Entry, int, Changes]]]:
        reads = {key: partial(self._readers[key].run, source) for key in keys}
        if not keys or (comparer := self._comparer()) is None:
            yield from ((reads[key], partial(self._encode, key)) for key in keys)
            return
        for first in range(0, len(keys), comparer.size):
            batch = keys[first : first + comparer.size]
            found = comparer.compare([(reads[key], self.held[key]) for key in batch])
            for key, difference in zip(batch, found, strict=True):
                yield partial(difference.rebuild, self.held[key]), partial(self._encode, key)

    def _encode(self, key: PageKey, buffer: Bytes) -> tuple[Entry, int, Changes]:
        old, form = as_array(self.held[key]), self._pages[key].form
        digest = digest_of(new := buffer[: len(old)])
        patch, count, positions = _native.make_patch(old, new, form)
        return (
            Entry(digest, patch),
            count * form[0],
            Changes(positions, _words(new, form[0])[positions]),
        )

    def rewind(self) -> None:
        """To what the receivers last confirmed, as far as there was room to remember that."""
        for key, (positions, values) in self._undo:
            _words(as_array(self.held[key]), values.itemsize)[positions] = values
        self._undo, self.changed_bytes, self._room = [], 0, self._bench.spare_bytes

    def advance(self, keys: list[PageKey], source: Memory) -> dict[PageKey, Entry]:
        entries, jobs = {}, self._jobs(keys, source)
        for key, (entry, changed, before) in zip(keys, self._bench.run(jobs), strict=True):
            entries[key], self._room = entry, self._room - before.nbytes
            self.changed_bytes += changed
            self._undo += [(key, before)] * (self._room >= 0)
        return entries

    def confirm(self) -> None:
        self._undo = []


class _Checked(NamedTuple):
    patch: bytes
    changes: Changes | None
    """Unless there was no room for them."""


class Patcher:
    """A receiver's pages. It writes nothing until `apply`."""

    def __init__(
        self, pages: Mapping[PageKey, Page], target: Memory, bench: Workbench, scratch: Scratch
    ) -> None:
        self._bench, self.pages, self._scratch = bench, pages, scratch
        both = target, bench.buffers[0]
        self._readers = {key: Copier((x.live, x.packed), both, scratch) for key, x in pages.items()}
        self._writers: dict[PageKey, Copier] = {}
        self._targets = {
            key: found
            for key, x in pages.items()
            if (found := target_of(x.live, x.form[0], target))
        }
        self._checked: dict[PageKey, _Checked] = {}
        self._room = bench.spare_bytes

    def _decode(self, key: PageKey, entry: Entry, buffer: Bytes) -> _Checked | None:
        page, form = buffer[: self.pages[key].nbytes], self.pages[key].form
        with suppress(PydistError):  # A patch for other values may make no sense with these.
            positions = _native.apply_patch(page, entry.patch or b"", form)
            if digest_of(page) == entry.digest:
                return _Checked(
                    entry.patch or b"", Changes(positions, _words(page, form[0])[positions])
                )
        return None

    def check(
        self, entries: Mapping[PageKey, Entry], read: Callable[[Copier, Memory], object]
    ) -> list[PageKey]:
        """Returns the pages that must come whole. `read` runs a copy out of the destination."""
        wanted = []
        jobs = (
            (partial(read, self._readers[k]), partial(self._decode, k, x))
            for k, x in entries.items()
        )
        for key, found in zip(entries, self._bench.run(jobs), strict=True):
            if found is None:
                wanted.append(key)
            elif found.patch and found.changes:
                is_kept = key in self._targets and found.changes.nbytes <= self._room
                self._checked[key] = found if is_kept else found._replace(changes=None)
                self._room -= found.changes.nbytes * is_kept
        return wanted

    def write(self, key: PageKey, buffer: Memory, target: Memory) -> None:
        if key not in self._writers:
            views = self.pages[key].packed, self.pages[key].live
            self._writers[key] = Copier(views, (buffer, target), self._scratch)
        self._writers[key].run(buffer, target)

    def apply(self, target: Memory) -> None:
        checked, buffer = self.forget(), self._bench.buffers[0]
        scatter(((self._targets[k], x.changes) for k, x in checked.items() if x.changes), target)
        for key, (patch, _) in ((k, x) for k, x in checked.items() if x.changes is None):
            self._readers[key].run(target, buffer)
            page = as_array(buffer.tensors[0])[: self.pages[key].nbytes]
            _native.apply_patch(page, patch, self.pages[key].form)
            self.write(key, buffer, target)

    def forget(self) -> dict[PageKey, _Checked]:
        checked, self._checked, self._room = self._checked, {}, self._bench.spare_bytes
        return checked
