"""The tensors that one rank publishes: their values, and how those differ from the newest version.

A tensor's change is a list of *records*, one for each page that differs, with the page's patch or
its new bytes. Records pile up until a version is confirmed, so a publish that fails loses none.
Once they would be half as large as the tensor, it is published *whole* instead.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from pydist.checkpoint.formats.batches import WriteBatch
from pydist.checkpoint.formats.checkpoint import StoredTensor, file_header
from pydist.checkpoint.formats.file_names import shard_name
from pydist.checkpoint.formats.versions import FilePart, Manifest, page_record
from pydist.checkpoint.storage.local_copy import HostModel, tensor_digest
from pydist.checkpoint.writers.flaws import Flaw, flaw_in_bytes
from pydist.copy.memory import as_array
from pydist.core.dtypes import CODES, itemsize
from pydist.core.planning.pages import LARGEST_PAGE_BYTES, form_of
from pydist.reshard.codecs.snapshot import Bytes


class VersionFile(NamedTuple):
    """One file of a version, ready to be written."""

    name: str
    chunks: list[memoryview]
    """Its bytes, in order. They are views of the writer's own memory."""
    parts: tuple[FilePart, ...]
    """Where each tensor lies in it, for the manifest."""


class _NewPage(NamedTuple):
    """A part of a tensor's new values."""

    name: str
    dtype: str
    begin_bytes: int
    data: Bytes


def _pages_of(load: WriteBatch, values: Mapping[str, Tensor]) -> list[_NewPage]:
    """Cut the slices of tensors that a load has brought into pages."""
    pages = []
    for name, tensor in values.items():
        data = as_array(tensor)
        dtype = load.slices[name].dtype
        slice_begin_bytes = load.slices[name].begin * itemsize(dtype)
        for offset in range(0, len(data), LARGEST_PAGE_BYTES):
            page = data[offset : offset + LARGEST_PAGE_BYTES]
            pages.append(_NewPage(name, dtype, slice_begin_bytes + offset, page))
    return pages


class WriterShard:
    """The whole tensors that one rank writes to every version."""

    def __init__(self, copy: HostModel, files: Mapping[int, Mapping[str, StoredTensor]]) -> None:
        """`files` has the tensors of each of this rank's safetensors files, by file number."""
        self._model = copy
        self._files = files
        self._data = {name: copy.data(name) for name in chain.from_iterable(files.values())}
        self._records: dict[str, bytearray] = {}
        self._whole = set(self._data)
        """The tensors for which a patch would not pay."""

    def start_from(self, manifest: Manifest) -> None:
        """Read the values of a published version, so that the next one can be a patch."""
        self._model.bring(self._data, manifest)
        self.confirm()

    def confirm(self) -> None:
        """Note that the newest version has the values that are held here."""
        self._records = {}
        self._whole = set()

    def take(self, load: WriteBatch, values: Mapping[str, Tensor]) -> dict[str, Flaw]:
        """Take in the new values of a load's slices, and return the flaws found in them.

        The tensors of `values` are used up.
        """
        pages = _pages_of(load, values)

        # Until its records are all listed, a tensor counts as whole, in case this is interrupted.
        patched = values.keys() - self._whole
        try:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                outcomes = list(pool.map(self._take_page, pages))
        finally:
            self._whole |= patched

        flaws: dict[str, Flaw] = {}
        for page, (flaw, record) in zip(pages, outcomes, strict=True):
            self._records.setdefault(page.name, bytearray()).extend(record)
            if flaw > flaws.get(page.name, Flaw.NONE):
                flaws[page.name] = flaw
        for name in values:
            if name in patched and 2 * len(self._records[name]) < len(self._data[name]):
                self._whole.remove(name)
            else:
                del self._records[name]
        return flaws

    def _take_page(self, page: _NewPage) -> tuple[Flaw, bytes]:
        """Scan a page and store it. Returns its flaw, and its record if it needs one."""
        # The scan brings the page into the cache for the comparison, and so costs little.
        flaw = flaw_in_bytes(page.data, page.dtype)

        name, _, begin_bytes, new = page
        held = self._data[name][begin_bytes : begin_bytes + len(new)]
        if name in self._whole:
            held[:] = new
            return flaw, b""
        _, dtype = self._model.headers[name]
        patch = self._model.snapshot.advance(name, begin_bytes, new, form_of(CODES[dtype])).patch
        if patch == b"":
            return flaw, b""
        return flaw, page_record(begin_bytes, len(held), held.tobytes() if patch is None else patch)

    def _changes(self) -> Iterator[tuple[str, memoryview]]:
        """Each tensor that has changed, with its whole bytes or its records."""
        for name, data in self._data.items():
            change = data.data if name in self._whole else memoryview(self._records.get(name, b""))
            if change:
                yield name, change

    @property
    def patch_bytes(self) -> int:
        """The size that this rank's patch file would have."""
        return sum(len(change) for _, change in self._changes())

    def patch(self, rank: int) -> list[VersionFile]:
        """This rank's patch file, unless nothing has changed."""
        changes = dict(self._changes())
        return [self._file(f"patch-{rank:05}.bin", b"", changes)] if changes else []

    def anchor(self, count: int) -> list[VersionFile]:
        """This rank's safetensors files, of `count` in all."""
        files = []
        for number, tensors in self._files.items():
            contents = {name: self._data[name].data for name in tensors}
            files.append(self._file(shard_name(number, count), file_header(tensors), contents))
        return files

    def _file(self, name: str, header: bytes, contents: Mapping[str, memoryview]) -> VersionFile:
        """A part has the digest of its tensor's new values, whether it holds those or records."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            digests = list(pool.map(tensor_digest, (self._data[tensor] for tensor in contents)))
        parts = []
        offset = len(header)
        for (tensor, data), digest in zip(contents.items(), digests, strict=True):
            parts.append(FilePart(self._model.numbers[tensor], offset, len(data), digest))
            offset += len(data)
        return VersionFile(name, [memoryview(header), *contents.values()], tuple(parts))
