"""The two ends of a patch: `PatchMaker` for a sender, and `PatchApplier` for a receiver.

A patch counts only if it leads from what the receiver really holds to the digest of the sender's
new page. So nothing depends on either end's memory of the past, and nothing can drift.

Patches are coded on the host, a page at a time, in a pool of threads. `gpu_pages.py` spares an end
that is on a GPU most of the way there.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, Memory, as_array
from pydist.copy.scatter import Changes, scatter, target_of
from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError
from pydist.core.planning.pages import Page, PageKey, PagePatch
from pydist.core.planning.transforms import CAST
from pydist.reshard.codecs.codec import Encoder, device_for_derived
from pydist.reshard.codecs.gpu_pages import GpuComparer, HostMirror
from pydist.reshard.codecs.snapshot import Bytes, Snapshot, apply_patch, digest_of

T = TypeVar("T")
_Fill: TypeAlias = Callable[[Memory], object]
"""Fills a buffer with the values of one page."""
_PageJob: TypeAlias = tuple[_Fill, Callable[[Bytes], T]]
"""What fills a buffer with a page, and what then works on that buffer."""
_Read: TypeAlias = Callable[[Callable[[Memory], Any]], Any]
"""Calls a function with the destination. If that may no longer be read, it gives None instead."""


def _as_words(page: Bytes, word_bytes: int) -> NDArray[np.unsignedinteger]:
    return page.view(f"u{word_bytes}")


class CodecPool:
    """The threads that code patches, each with a buffer of one page on the host."""

    def __init__(self, page_bytes: int, staging_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.batch_bytes = max(staging_bytes // 16, page_bytes)
        """How much a GPU compares, or is sent to scatter, at a time."""
        self.spare_bytes = staging_bytes // 4
        """What a sender, and what a receiver, may spend on remembering changes."""

        # Coding a page can take 16 times its size, and the threads get half of the staging.
        threads = max(min(torch.get_num_threads(), staging_bytes // (32 * page_bytes)), 1)
        pages = torch.empty((threads, page_bytes), dtype=torch.uint8, device=CPU)
        self.nbytes = pages.nbytes
        self.buffers = [Memory([page], streamed=False) for page in pages]
        self._arrays = list(map(as_array, pages))

    def run(self, jobs: Iterable[_PageJob[T]]) -> Iterator[T]:
        """The results of some jobs, in order.

        Buffers are filled in the calling thread, and so on its CUDA streams.
        """
        threads = len(self.buffers)
        pending: deque[Future[T]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for number, (fill, work) in enumerate(jobs):
                if len(pending) == threads:  # The oldest job has the buffer that is needed next.
                    yield pending.popleft().result()
                fill(self.buffers[number % threads])
                if threads == 1:
                    yield work(self._arrays[0])
                else:
                    pending.append(pool.submit(work, self._arrays[number % threads]))
            for future in pending:
                yield future.result()


class _EncodedPage(NamedTuple):
    patch: PagePatch
    changed_bytes: int
    old_values: Changes
    """What would take the snapshot back."""


class PatchMaker:
    """A sender's pages, with a snapshot of what its receivers should hold. That begins as zeros."""

    def __init__(self, pages: Mapping[PageKey, Page]) -> None:
        self._pages = pages
        self.snapshot = Snapshot({key: page.nbytes for key, page in pages.items()})
        self.nbytes = sum(page.nbytes for page in pages.values())
        self.changed_bytes = 0
        """The size of the values that have changed since the last `rewind`."""
        self._undo: list[tuple[PageKey, Changes]] = []
        self._undo_room_bytes = 0

    def compile(self, encoder: Encoder, source: Memory, pool: CodecPool) -> None:
        """Compile a copy of each page out of the source."""
        self._pool = pool
        device = device_for_derived(source)
        self._comparer = None
        self._readers = {}
        if device != CPU:
            self._comparer = GpuComparer(
                self._pages, self.snapshot, encoder, device, pool.batch_bytes
            )
            return
        memories = source, pool.buffers[0]
        for key, page in self._pages.items():
            self._readers[key] = encoder.reader(
                [page.live, page.packed, *page.places], memories, CAST
            )

    def _jobs(self, keys: list[PageKey], source: Memory) -> Iterator[_PageJob[_EncodedPage]]:
        if self._comparer is None:
            for key in keys:
                yield partial(self._readers[key].run, source), partial(self._encode, key)
            return
        for key, difference in zip(keys, self._comparer.compare(keys, source), strict=True):
            yield difference.rebuild, partial(self._encode, key)

    def _encode(self, key: PageKey, buffer: Bytes) -> _EncodedPage:
        page = self._pages[key]
        word_bytes = page.form[0]
        new = buffer[: page.nbytes]
        digest = digest_of(new)
        patch, changed_words, positions = self.snapshot.advance(key, 0, new, page.form)
        # The buffer now has the old values at those positions.
        old_values = Changes(positions, _as_words(new, word_bytes)[positions])
        return _EncodedPage(PagePatch(digest, patch), changed_words * word_bytes, old_values)

    def rewind(self) -> None:
        """Take the snapshot back to what the receivers last confirmed, as far as is remembered."""
        for key, (positions, values) in self._undo:
            _as_words(self.snapshot.data(key), values.itemsize)[positions] = values
        self._undo = []
        self._undo_room_bytes = self._pool.spare_bytes
        self.changed_bytes = 0

    def advance(self, keys: list[PageKey], source: Memory) -> dict[PageKey, PagePatch]:
        """Bring some pages of the snapshot to the source's values, and return their patches."""
        patches = {}
        for key, encoded in zip(keys, self._pool.run(self._jobs(keys, source)), strict=True):
            patches[key] = encoded.patch
            self.changed_bytes += encoded.changed_bytes
            self._undo_room_bytes -= encoded.old_values.nbytes
            if self._undo_room_bytes >= 0:
                self._undo.append((key, encoded.old_values))
        return patches

    def confirm(self) -> None:
        """Note that every receiver now holds the snapshot's values."""
        self._undo = []


class _CheckedPatch(NamedTuple):
    """A patch that leads from the receiver's values to the sender's digest."""

    patch: bytes
    changes: Changes | None
    """The words to write. None if they cannot be scattered, or there was no room to keep them."""


class PatchApplier:
    """A receiver's pages. It checks patches as they come, and writes nothing until `apply`."""

    def __init__(
        self, pages: Mapping[PageKey, Page], target: Memory, pool: CodecPool, scratch: Scratch
    ) -> None:
        self.pages = pages
        self._pool = pool
        self._scratch = scratch
        memories = (target, pool.buffers[0])
        self._readers = {
            key: Copier((page.live, page.packed), memories, scratch) for key, page in pages.items()
        }
        self._writers: dict[PageKey, Copier] = {}
        """Compiled on first use, since most pages are only ever scattered into."""
        self._scatter_targets = {}
        for key, page in pages.items():
            scatter_target = target_of(page.live, page.form[0], target)
            if scatter_target:
                self._scatter_targets[key] = scatter_target
        self._mirror = None
        self._most_kept_bytes = pool.spare_bytes
        if pages and any(device != CPU for device in target.devices):
            self._mirror = HostMirror(pages, scratch)
            self._most_kept_bytes = max(pool.spare_bytes, self._mirror.nbytes)
        self.forget()

    def _decode(self, key: PageKey, received: PagePatch, buffer: Bytes) -> _CheckedPatch | None:
        """Try a patch on a copy of its page. Returns None if the digest does not come out."""
        page = self.pages[key]
        values = buffer[: page.nbytes]
        patch = received.patch or b""
        with suppress(PydistError):  # A patch for other values may make no sense with these.
            positions = apply_patch(values, patch, page.form)
            if digest_of(values) == received.digest:
                new_words = _as_words(values, page.form[0])[positions]
                return _CheckedPatch(patch, Changes(positions, new_words))
        return None

    def _jobs(
        self, patches: Mapping[PageKey, PagePatch], read: _Read
    ) -> Iterator[_PageJob[_CheckedPatch | None]]:
        mirror = self._mirror
        current: Set[PageKey] = set()
        if mirror is not None:
            current = read(partial(mirror.current, list(patches))) or set()

        def fill(key: PageKey, buffer: Memory) -> None:
            if key not in current:
                read(lambda target: self._readers[key].run(target, buffer))

        def decode(key: PageKey, buffer: Bytes) -> _CheckedPatch | None:
            if mirror is None:
                return self._decode(key, patches[key], buffer)
            if key not in current:
                mirror.put(key, buffer)
            return self._decode(key, patches[key], mirror.snapshot.data(key))

        for key in patches:
            yield partial(fill, key), partial(decode, key)

    def check(self, patches: Mapping[PageKey, PagePatch], read: _Read) -> list[PageKey]:
        """Keep the patches that fit, and return the pages that must come whole."""
        jobs = self._jobs(patches, read)
        unpatched = []
        for key, checked in zip(patches, self._pool.run(jobs), strict=True):
            if checked is None:
                unpatched.append(key)
            elif checked.patch and checked.changes:
                if key in self._scatter_targets and checked.changes.nbytes <= self._room_bytes:
                    self._checked[key] = checked
                    self._room_bytes -= checked.changes.nbytes
                else:
                    self._checked[key] = checked._replace(changes=None)
        return unpatched

    def write_page(self, key: PageKey, buffer: Memory, target: Memory) -> None:
        """Write a whole page from a buffer into the destination."""
        if key not in self._writers:
            page = self.pages[key]
            self._writers[key] = Copier((page.packed, page.live), (buffer, target), self._scratch)
        self._writers[key].run(buffer, target)
        if self._mirror is not None:
            self._mirror.put(key, as_array(buffer.tensors[0]))

    def apply(self, target: Memory) -> None:
        """Write all the patches that have been checked."""
        checked = self._checked
        self.forget()
        scatters = (
            (self._scatter_targets[key], changes)
            for key, (_, changes) in checked.items()
            if changes
        )
        scatter(scatters, target, self._pool.batch_bytes)

        # Where the changes were not kept, patch a copy of the page again, and write all of it.
        buffer = self._pool.buffers[0]
        for key, (patch, changes) in checked.items():
            if changes is None:
                page = self.pages[key]
                self._readers[key].run(target, buffer)
                apply_patch(as_array(buffer.tensors[0])[: page.nbytes], patch, page.form)
                self.write_page(key, buffer, target)

    def forget(self) -> None:
        """Drop the patches that have been checked."""
        self._checked: dict[PageKey, _CheckedPatch] = {}
        self._room_bytes = self._most_kept_bytes
