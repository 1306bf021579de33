"""The tensors that one rank publishes: their values, and how those differ from the newest version.

A tensor's change is a list of *records*, one for each page that differs, with the page's patch or
its new bytes. Records pile up until a version is confirmed, so a publish that fails loses none.
Once they would be half as large as the tensor, it is published *whole* instead.

No page goes across two of a tensor's blocks, and the records are kept by block. So a reader can
fetch just those of its own rows.
"""

from collections.abc import Mapping, Set
from itertools import accumulate, chain, compress
from typing import NamedTuple

import numpy as np
import torch

from pydist import _native
from pydist.checkpoint.formats.batches import SliceRun, WriteBatch
from pydist.checkpoint.formats.blocks import (
    BLOCK_ENTRY,
    block_bounds,
    blocks_of,
    blocks_over,
    table_name,
)
from pydist.checkpoint.formats.checkpoint import file_header
from pydist.checkpoint.formats.file_names import shard_name
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.formats.versions import FilePart, Manifest
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.core.dtypes import CODES, itemsize
from pydist.core.geometry.views import Ints
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.snapshot import Bytes


class VersionFile(NamedTuple):
    """One file of a version, ready to be written."""

    name: str
    chunks: list[memoryview]
    """Its bytes, in order. They are views of the writer's own memory."""
    parts: tuple[FilePart, ...]
    """Where each tensor lies in it, for the manifest. Only tensors and patches have parts."""


class _Pages(NamedTuple):
    """The pages of a run of slices, with an item for each in every column."""

    names: list[str]
    blocks: list[int]
    rows: Ints
    """Its first byte in the snapshot, in the batch and in its tensor, and its size."""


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
        self._patch_sizes: dict[str, int] = {}
        """The bytes of each tensor's records."""
        self._whole = set(self._data)
        """The tensors for which a patch would not pay."""
        self._pages: dict[tuple[str, int], _Pages] = {}
        """By the tensor and the element with which a run begins. Every version has the same."""

    def start_from(self, manifest: Manifest) -> None:
        """Read the values of a published version, so that the next one can be a patch."""
        self._model.hold(dict.fromkeys(self._data), manifest, progress=None)
        self.confirm()

    def confirm(self) -> None:
        """Note that the newest version has the values that are held here."""
        self._records = {}
        self._patch_sizes = {}
        self._whole = set()

    def _pages_of(self, batch: WriteBatch, run: SliceRun) -> _Pages:
        """Cut a run's slices into pages."""
        key = run.names[0], batch.slices[run.names[0]].begin
        if key in self._pages:
            return self._pages[key]
        names = []
        blocks = []
        rows = []
        for name in run.names:
            part = batch.slices[name]
            span = range(part.begin * itemsize(run.dtype), part.end * itemsize(run.dtype))
            held_at = self._model.snapshot.begin_of(name)
            bounds = block_bounds(len(self._data[name]), of_patch=True)
            for block in blocks_over(bounds, span):
                begin, end = max(bounds[block], span.start), min(bounds[block + 1], span.stop)
                names.append(name)
                blocks.append(block)
                rows.append(
                    (held_at + begin, part.at_bytes + begin - span.start, begin, end - begin)
                )
        self._pages[key] = _Pages(names, blocks, np.array(rows, np.int64))
        return self._pages[key]

    def take(self, batch: WriteBatch, values: Bytes) -> None:
        """Take in the new values of a batch's slices, from its buffer, which is used up."""
        # Until its records are all listed, a tensor counts as whole, in case this is interrupted.
        patched = batch.slices.keys() - self._whole
        self._whole |= patched
        for name in patched - self._records.keys():
            bounds = block_bounds(len(self._data[name]), of_patch=True)
            self._records[name] = [b""] * (len(bounds) - 1)

        for run in batch.runs.values():
            self._take_pages(self._pages_of(batch, run), values, run.dtype, patched)
        for name in patched:
            nbytes = sum(map(len, self._records[name]))
            if 2 * nbytes < len(self._data[name]):
                self._patch_sizes[name] = nbytes
                self._whole.remove(name)
            else:
                del self._records[name]

    def _take_pages(self, pages: _Pages, values: Bytes, dtype: str, patched: Set[str]) -> None:
        """Store pages, and add the records of those that belong to the `patched` tensors."""
        held = self._model.snapshot.array
        is_patched = np.array([name in patched for name in pages.names])
        for held_at, new_at, _, nbytes in pages.rows[~is_patched].tolist():
            held[held_at : held_at + nbytes] = values[new_at : new_at + nbytes]

        form = form_of(CODES[dtype])
        threads = torch.get_num_threads()
        records = _native.make_records(held, values, pages.rows[is_patched], form, threads)
        places = compress(zip(pages.names, pages.blocks, strict=True), is_patched.tolist())
        for (name, block), record in zip(places, records, strict=True):
            self._records[name][block] += record

    def _changes(self) -> dict[str, int]:
        """Each tensor that has changed, with the size of its whole bytes or of its records."""
        sizes_bytes = self._patch_sizes | {name: len(self._data[name]) for name in self._whole}
        return {name: nbytes for name in self._data if (nbytes := sizes_bytes.get(name))}

    @property
    def patch_bytes(self) -> int:
        """The size that this rank's patch file would have."""
        return sum(self._changes().values())

    def patch(self, rank: int) -> list[VersionFile]:
        """This rank's patch file and its block table, unless nothing has changed."""
        names = list(self._changes())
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
        chunks = [memoryview(header)]
        stored_ends: list[int] = []  # Those of the blocks, each within its tensor's part.
        for name in names:
            if is_patch and name not in self._whole:
                chunks.append(memoryview(b"".join(self._records[name])))
                stored_ends += accumulate(map(len, self._records[name]))
            else:
                chunks.append(self._data[name].data)
                stored_ends += block_bounds(len(self._data[name]), of_patch=is_patch)[1:]

        tensors = np.array([self._model.numbers[name] for name in names], np.int64)
        counts, begins, ends = blocks_of(self._model.nbytes[tensors], of_patch=is_patch)
        block_digests = self._model.digests(np.repeat(tensors, counts), begins, ends)
        digests = np.add.reduceat(block_digests, np.cumsum(counts) - counts)
        sizes_bytes = list(map(len, chunks[1:]))
        offsets_bytes = accumulate(sizes_bytes, initial=len(header))
        texts = map("{:016x}".format, digests.tolist())
        parts = tuple(zip(tensors.tolist(), offsets_bytes, sizes_bytes, texts, strict=False))
        files = [VersionFile(file_name, chunks, parts)]

        is_listed = np.repeat(counts > 1, counts)
        if is_listed.any():
            table = np.empty(len(is_listed), BLOCK_ENTRY)
            table["digest"] = block_digests
            table["end_bytes"] = stored_ends
            data = memoryview(table[is_listed].tobytes())
            files.append(VersionFile(table_name(file_name), [data], ()))
        return files
