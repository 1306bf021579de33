"""The tensors that one rank publishes: their values, and how those differ from the newest version.

The changes pile up until a version is confirmed, so a publish that fails loses none.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from pydist import _native
from pydist.checkpoint.bad_steps import Flaw, flaw_in_bytes
from pydist.checkpoint.commit import shard_name
from pydist.checkpoint.formats.checkpoint import Stored, file_header
from pydist.checkpoint.formats.loads import Load
from pydist.checkpoint.formats.versions import Manifest, Part, record_of
from pydist.checkpoint.storage.local_copy import HostModel, tensor_digest
from pydist.copy.memory import as_array
from pydist.core.dtypes import CODES, itemsize
from pydist.core.planning.pages import LARGEST_PAGE_BYTES, form_of
from pydist.reshard.codecs.patches import Bytes


class File(NamedTuple):
    name: str
    chunks: list[memoryview]
    parts: tuple[Part, ...]


class _Page(NamedTuple):
    """A part of a tensor's new values."""

    name: str
    dtype: str
    begin_bytes: int
    data: Bytes


class Share:
    def __init__(self, copy: HostModel, files: Mapping[int, Mapping[str, Stored]]) -> None:
        self._tensors, self._files = copy, files
        self._data = {name: copy.data(name) for name in chain(*files.values())}
        self._records: dict[str, bytearray] = {}
        self._whole = set(self._data)
        """The tensors for which a patch would not pay."""

    def start_from(self, manifest: Manifest) -> None:
        self._tensors.bring(self._data, manifest)
        self.confirm()

    def confirm(self) -> None:
        """The newest version has these values."""
        self._records, self._whole = {}, set()

    def _record(self, name: str, begin: int, new: Bytes) -> bytes:
        old = self._data[name][begin : begin + len(new)]
        if name in self._whole:
            old[:] = new
            return b""
        patch, *_ = _native.make_patch(old, new, form_of(CODES[self._tensors.headers[name][1]]))
        if patch == b"":
            return b""
        return record_of(begin, len(old), old.tobytes() if patch is None else patch)

    def _take_page(self, page: _Page) -> tuple[Flaw, bytes]:
        # The scan brings the page into the cache for the comparison, and so costs little.
        flaw = flaw_in_bytes(page.data, page.dtype)
        return flaw, self._record(page.name, page.begin_bytes, page.data)

    def take(self, load: Load, values: Mapping[str, Tensor]) -> dict[str, Flaw]:
        """Returns the flaws in `values`, which has the load's slices and is spoilt."""
        pages = []
        for name, tensor in values.items():
            new = as_array(tensor)
            dtype = load.slices[name].dtype
            first = load.slices[name].begin * itemsize(dtype)
            for at in range(0, len(new), LARGEST_PAGE_BYTES):
                pages.append(_Page(name, dtype, first + at, new[at : at + LARGEST_PAGE_BYTES]))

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

    def _changes(self) -> Iterator[tuple[str, memoryview]]:
        for name, data in self._data.items():
            if (
                change := data.data
                if name in self._whole
                else memoryview(self._records.get(name, b""))
            ):
                yield name, change

    @property
    def patch_bytes(self) -> int:
        return sum(len(change) for _, change in self._changes())

    def _file(self, name: str, header: bytes, contents: Mapping[str, memoryview]) -> File:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            digests = list(pool.map(tensor_digest, (self._data[tensor] for tensor in contents)))
        parts, offset = [], len(header)
        for (tensor, data), digest in zip(contents.items(), digests, strict=True):
            parts.append(Part(self._tensors.numbers[tensor], offset, len(data), digest))
            offset += len(data)
        return File(name, [memoryview(header), *contents.values()], tuple(parts))

    def patch(self, rank: int) -> list[File]:
        changes = dict(self._changes())
        return [self._file(f"patch-{rank:05}.bin", b"", changes)] if changes else []

    def anchor(self, count: int) -> list[File]:
        """This rank's safetensors files, of `count` in all."""
        return [
            self._file(
                shard_name(number, count), file_header(file), {x: self._data[x].data for x in file}
            )
            for number, file in self._files.items()
        ]
