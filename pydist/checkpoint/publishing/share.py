"""The tensors that one rank publishes: their values, and how those differ from the newest version.

A tensor's change is a list of *records*, one for each page that differs, with the page's patch or
its new bytes. Records pile up until a version is confirmed, so a publish that fails loses none.
Once they would be half as large as the tensor, it is published *whole* instead.

No page goes across two of a tensor's blocks, and the records are kept by block. So a reader can
fetch just those of its own rows.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pydist.checkpoint.formats.batches import WriteBatch
from pydist.checkpoint.formats.blocks import BLOCK_ENTRY, block_bounds, blocks_over, table_name
from pydist.checkpoint.formats.checkpoint import StoredTensor, file_header
from pydist.checkpoint.formats.file_names import shard_name
from pydist.checkpoint.formats.versions import FilePart, Manifest, page_record
from pydist.checkpoint.storage.local_copy import HostModel, block_digests, joined_digest
from pydist.checkpoint.storage.threads import map_in_threads
from pydist.checkpoint.writers.flaws import Flaw, flaw_in_bytes
from pydist.copy.memory import as_array
from pydist.core.dtypes import CODES, itemsize
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.snapshot import Bytes


class VersionFile(NamedTuple):
    """One file of a version, ready to be written."""

    name: str
    chunks: list[memoryview]
    """Its bytes, in order. They are views of the writer's own memory."""
    parts: tuple[FilePart, ...]
    """Where each tensor lies in it, for the manifest. Only tensors and patches have parts."""


class _NewPage(NamedTuple):
    """A part of a tensor's new values."""

    name: str
    dtype: str
    block: int
    begin_bytes: int
    data: Bytes


class WriterShard:
    """The whole tensors that one rank writes to every version."""

    def __init__(self, copy: HostModel, files: Mapping[int, Mapping[str, StoredTensor]]) -> None:
        """`files` has the tensors of each of this rank's safetensors files, by file number."""
        self._model = copy
        self._files = files
        self._data = {name: copy.data(name) for name in chain.from_iterable(files.values())}
        self.nbytes = sum(map(len, self._data.values()))
        self._records: dict[str, list[bytes]] = {}
        """For each tensor, the records of each of its blocks."""
        self._whole = set(self._data)
        """The tensors for which a patch would not pay."""

    def start_from(self, manifest: Manifest) -> None:
        """Read the values of a published version, so that the next one can be a patch."""
        self._model.hold(dict.fromkeys(self._data), manifest, progress=None)
        self.confirm()

    def confirm(self) -> None:
        """Note that the newest version has the values that are held here."""
        self._records = {}
        self._whole = set()

    def _pages_of(self, load: WriteBatch, values: Mapping[str, Tensor]) -> list[_NewPage]:
        """Cut the slices of tensors that a load has brought into pages."""
        pages = []
        for name, tensor in values.items():
            data = as_array(tensor)
            dtype = load.slices[name].dtype
            first = load.slices[name].begin * itemsize(dtype)
            span = range(first, first + len(data))
            bounds = block_bounds(len(self._data[name]), of_patch=True)
            for block in blocks_over(bounds, span):
                begin = max(bounds[block], first)
                page = data[begin - first : bounds[block + 1] - first]
                pages.append(_NewPage(name, dtype, block, begin, page))
        return pages

    def take(self, load: WriteBatch, values: Mapping[str, Tensor]) -> dict[str, Flaw]:
        """Take in the new values of a load's slices, and return the flaws found in them.

        The tensors of `values` are used up.
        """
        pages = self._pages_of(load, values)

        # Until its records are all listed, a tensor counts as whole, in case this is interrupted.
        patched = values.keys() - self._whole
        try:
            outcomes = map_in_threads(self._take_page, pages, lambda page: len(page.data))
        finally:
            self._whole |= patched

        for name in values.keys() - self._records.keys():
            bounds = block_bounds(len(self._data[name]), of_patch=True)
            self._records[name] = [b""] * (len(bounds) - 1)
        flaws: dict[str, Flaw] = {}
        for page, (flaw, record) in zip(pages, outcomes, strict=True):
            self._records[page.name][page.block] += record
            if flaw > flaws.get(page.name, Flaw.NONE):
                flaws[page.name] = flaw
        for name in values:
            if name in patched and 2 * self._records_bytes(name) < len(self._data[name]):
                self._whole.remove(name)
            else:
                del self._records[name]
        return flaws

    def _take_page(self, page: _NewPage) -> tuple[Flaw, bytes]:
        """Scan a page and store it. Returns its flaw, and its record if it needs one."""
        # The scan brings the page into the cache for the comparison, and so costs little.
        flaw = flaw_in_bytes(page.data, page.dtype)

        name, _, _, begin_bytes, new = page
        held = self._data[name][begin_bytes : begin_bytes + len(new)]
        if name in self._whole:
            held[:] = new
            return flaw, b""
        _, dtype = self._model.headers[name]
        patch = self._model.snapshot.advance(name, begin_bytes, new, form_of(CODES[dtype])).patch
        if patch == b"":
            return flaw, b""
        return flaw, page_record(begin_bytes, len(held), held.tobytes() if patch is None else patch)

    def _records_bytes(self, name: str) -> int:
        return sum(map(len, self._records.get(name, ())))

    def _changes(self) -> Iterator[tuple[str, int]]:
        """Each tensor that has changed, with the size of its whole bytes or of its records."""
        for name, data in self._data.items():
            nbytes = len(data) if name in self._whole else self._records_bytes(name)
            if nbytes:
                yield name, nbytes

    @property
    def patch_bytes(self) -> int:
        """The size that this rank's patch file would have."""
        return sum(nbytes for _, nbytes in self._changes())

    def patch(self, rank: int) -> list[VersionFile]:
        """This rank's patch file and its block table, unless nothing has changed."""
        names = [name for name, _ in self._changes()]
        return self._file(f"patch-{rank:05}.bin", b"", names, is_patch=True) if names else []

    def anchor(self, count: int) -> list[VersionFile]:
        """This rank's safetensors files, of `count` in all, and their block tables."""
        files = []
        for number, tensors in self._files.items():
            file_name = shard_name(number, count)
            files += self._file(file_name, file_header(tensors), list(tensors), is_patch=False)
        return files

    def _file(
        self, file_name: str, header: bytes, names: list[str], *, is_patch: bool
    ) -> list[VersionFile]:
        """A file with a part for each of those tensors, and its block table if it needs one.

        The digests are those of the tensors' new values, whether a part holds those or records.
        """
        digest = partial(block_digests, of_patch=is_patch)
        digests_by_tensor = map_in_threads(digest, [self._data[name] for name in names], len)

        chunks = [memoryview(header)]
        parts = []
        entries: list[tuple[int, int]] = []
        offset = len(header)
        for name, digests in zip(names, digests_by_tensor, strict=True):
            data = self._data[name]
            if is_patch and name not in self._whole:
                chunks.append(memoryview(b"".join(self._records[name])))
                ends = list(accumulate(map(len, self._records[name])))
            else:
                chunks.append(data.data)
                ends = list(block_bounds(len(data), of_patch=is_patch)[1:])
            if len(digests) > 1:
                entries += zip(digests, ends, strict=True)
            parts.append(
                FilePart(self._model.numbers[name], offset, ends[-1], joined_digest(digests))
            )
            offset += ends[-1]

        files = [VersionFile(file_name, chunks, tuple(parts))]
        if entries:
            table = np.array(entries, BLOCK_ENTRY).tobytes()
            files.append(VersionFile(table_name(file_name), [memoryview(table)], ()))
        return files
