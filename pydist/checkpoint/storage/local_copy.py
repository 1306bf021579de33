"""Tensors on the host, brought to a published version and checked against its digests.

Tensors take the steps of their chain a batch at a time. Most are read whole. A tensor of which only
some rows are wanted is read by the blocks that those rows touch, if its steps have block tables.
"""

import itertools
import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist import _native
from pydist.checkpoint.formats.blocks import BLOCK_ENTRY, block_bounds, blocks_over
from pydist.checkpoint.formats.stored import Places, StoredTensors
from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.storage.base import RangeRead
from pydist.checkpoint.storage.chains import NO_FILE, ChainStep, TableRows, chain_to
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.copy.memory import DTYPES
from pydist.core.dtypes import CODES, itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.snapshot import Bytes, Snapshot
from pydist.reshard.executor.progress import progress_bar

_BATCH_BYTES = 256 << 20
_WORD_BYTES = 4


class _PartReads(NamedTuple):
    """What one step reads, and how the result is checked. Each column has an item for a tensor."""

    tensor: Ints
    """Its number."""
    stored_begin: Ints
    stored_end: Ints
    """The bytes that are read, counted within the tensor's part, if that has records."""
    begin: Ints
    end: Ints
    """The bytes of the tensor that the read gives new values."""
    digest: NDArray[np.uint64]
    """The digest of those bytes afterwards."""


def _joined_reads(
    keys: Sequence[str], file: Ints, offsets_bytes: Ints, sizes_bytes: Ints
) -> tuple[list[RangeRead], Bytes, Ints]:
    """The fewest reads that bring some ranges of files into one new array.

    Returns those, the array, and where each range will begin in it.
    """
    order = np.lexsort((offsets_bytes, file))
    file, offsets_bytes, sizes_bytes = file[order], offsets_bytes[order], sizes_bytes[order]
    bounds = np.append(0, np.cumsum(sizes_bytes))
    data = np.empty(bounds[-1], np.uint8)
    # Ranges follow one another in a file as long as they are equally far from their new places.
    changes = np.diff(file, prepend=NO_FILE) | np.diff(offsets_bytes - bounds[:-1], prepend=0)
    reads = [
        RangeRead(
            keys[file[first]], int(offsets_bytes[first]), data[bounds[first] : bounds[end]].data
        )
        for first, end in itertools.pairwise([*np.flatnonzero(changes), len(file)])
    ]
    return reads, data, bounds[np.argsort(order)]


class HostModel:
    """A model on the host. It has addresses for all the tensors, and memory for those in use."""

    def __init__(self, history: VersionHistory, headers: Headers) -> None:
        self._history = history
        self.headers = dict(sorted(headers.items()))
        self.numbers = {name: number for number, name in enumerate(self.headers)}
        """The number by which a manifest knows each tensor."""
        self._sizes_bytes = {
            name: math.prod(shape) * itemsize(dtype)
            for name, (shape, dtype) in self.headers.items()
        }
        self.snapshot = Snapshot(self._sizes_bytes, is_sparse=True)
        # The same by the tensors' numbers.
        self._names = list(self.headers)
        self.nbytes = np.array(list(self._sizes_bytes.values()), np.int64)
        self._begins = np.array(list(map(self.snapshot.begin_of, self.headers)), np.int64)
        self._dtypes = np.array([CODES[dtype] for _, dtype in self.headers.values()], np.int64)
        self._versions: dict[str, Manifest] = {}
        """The version that each tensor has been proven to hold."""
        self._in_memory: set[str] = set()
        """The tensors that may take memory, whatever they hold."""
        self._from_anchor: list[ChainStep] = []
        self.read_bytes = 0
        """How much of anchors and patches has been read so far."""

    def data(self, name: str) -> Bytes:
        return self.snapshot.data(name)

    def tensor(self, name: str) -> Tensor:
        shape, dtype = self.headers[name]
        return self.snapshot.tensor(name).view(DTYPES[CODES[dtype]]).view(shape)

    def stored(self) -> StoredTensors:
        """Where each tensor lies in the snapshot's array, which stands for the only file."""
        places = Places(np.zeros_like(self._begins), self._begins, self.nbytes, self._dtypes)
        return StoredTensors([None], self.headers, places)

    def digests(self, tensors: Ints, begins: Ints, ends: Ints) -> NDArray[np.uint64]:
        """What some bytes of each tensor, which begin on a word, add to its digest."""
        spans = np.column_stack([self._begins[tensors] + begins, ends - begins, begins])
        return self.snapshot.digests(spans, _WORD_BYTES)

    def _span_of(self, name: str, rows: range) -> range:
        """The bytes of some rows of a tensor."""
        shape, _ = self.headers[name]
        row_count = max(shape[0], 1) if shape else 1
        row_bytes = self._sizes_bytes[name] // row_count
        return range(rows.start * row_bytes, rows.stop * row_bytes)

    def drop(self, name: str, but: range = range(0)) -> None:
        """Give a tensor's memory back, except that of the rows in `but`."""
        self._versions.pop(name, None)
        kept = self._span_of(name, but)
        # Memory goes back in whole pages, so the kept rows are widened to those.
        self.snapshot.discard(name, 0, kept.start // mmap.PAGESIZE * mmap.PAGESIZE)
        self.snapshot.discard(name, round_up(kept.stop, mmap.PAGESIZE), self._sizes_bytes[name])

    def batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Divide tensors into batches of a bounded size. A larger tensor is a batch by itself."""
        batch: list[str] = []
        batch_bytes = 0
        for name in names:
            if batch and batch_bytes + self._sizes_bytes[name] > _BATCH_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
            batch.append(name)
            batch_bytes += self._sizes_bytes[name]
        if batch:
            yield batch

    def hold(
        self, wanted: Mapping[str, range | None], manifest: Manifest, progress: bool | None = False
    ) -> None:
        """Bring some rows of some tensors to a version, and free all others. None is all rows.

        `progress` is as `shown` is for `progress_bar`.
        """
        for name in self._in_memory - wanted.keys():
            self.drop(name)
        self._in_memory = set(wanted)
        partial_rows = {
            name: rows
            for name, rows in wanted.items()
            if rows is not None and len(self._span_of(name, rows)) < self._sizes_bytes[name]
        }
        whole = [name for name in wanted if name not in partial_rows]
        sizes_bytes = {name: self._sizes_bytes[name] for name in whole}
        sizes_bytes |= {name: len(self._span_of(name, rows)) for name, rows in partial_rows.items()}

        batches = itertools.chain(
            self._bringing(whole, manifest), self._bringing_rows(partial_rows, manifest)
        )
        if progress is False:
            # Even a hidden bar would advance one that the caller has open.
            list(batches)
            return
        with progress_bar("fetch", sum(sizes_bytes.values()), shown=progress) as advance:
            for batch in batches:
                advance(sum(sizes_bytes[name] for name in batch))

    # Whole tensors

    def bring(self, names: Collection[str], wanted: Manifest) -> None:
        """Bring some tensors to a version."""
        list(self._bringing(names, wanted))

    def _bringing(self, names: Collection[str], wanted: Manifest) -> Iterator[list[str]]:
        """As `bring`, but yield each batch once it is right.

        After an error, the next call reads only what is still missing.
        """
        self._in_memory.update(names)
        names_by_version: dict[str | None, list[str]] = {}
        for name in names:
            held = self._versions.get(name)
            names_by_version.setdefault(held.folder if held else None, []).append(name)

        for alike in names_by_version.values():
            chain = self._chain(self._versions.get(alike[0]), wanted)
            for batch in self.batches(alike):
                try:
                    self._take_chain(chain, batch)
                except DamagedVersionError as error:
                    # An anchor after the damage does without the patch that has it.
                    anchor = self._history.from_anchor(wanted)[0]
                    if not chain[0].is_patch or error.number > anchor.number:
                        raise
                    chain = self._chain(None, wanted)
                    self._take_chain(chain, batch)
                yield batch

    def _chain(self, held: Manifest | None, wanted: Manifest) -> list[ChainStep]:
        """The steps to a version. Those from an anchor are kept, as a caller may read in turns."""
        if held is not None:
            return chain_to(self._history, self.headers, held, wanted)
        if not self._from_anchor or self._from_anchor[-1].manifest.folder != wanted.folder:
            self._from_anchor = chain_to(self._history, self.headers, None, wanted)
        return self._from_anchor

    def _take_chain(self, chain: list[ChainStep], names: list[str]) -> None:
        """Carry out the steps for whole tensors. One that a step leaves unchanged has no read."""
        numbers = np.array([self.numbers[name] for name in names], np.int64)
        for step in chain:
            parts = step.parts(len(self.headers))
            changed = numbers[parts.file[numbers] != NO_FILE]
            zeros = np.zeros_like(changed)
            stored_ends, ends = parts.nbytes[changed], self.nbytes[changed]
            reads = _PartReads(changed, zeros, stored_ends, zeros, ends, parts.digest[changed])
            self._take_step(step, reads)
            self._versions |= dict.fromkeys(names, step.manifest)

    # Rows of tensors

    def _bringing_rows(self, rows: Mapping[str, range], wanted: Manifest) -> Iterator[list[str]]:
        """Bring some rows of some tensors to a version, and yield each batch once it is right.

        The tensors' other rows are dropped, and so the tensors count as holding no version.
        """
        if not rows:
            return
        chain = self._chain(None, wanted)
        tables = {step: step.table_rows(self.nbytes) for step in chain}
        for batch in self.batches(rows):
            spans = {}
            for name in batch:
                self._versions.pop(name, None)
                span = self._blocks_span(tables, name, rows[name])
                if span is not None:
                    spans[name] = span
            try:
                for step in chain:
                    self._take_step(step, self._block_reads(step, tables[step], spans))
            except DamagedVersionError:
                # Only a table may be at fault. The manifest's own digests decide.
                spans = {}
            self._take_chain(chain, [name for name in batch if name not in spans])
            for name in batch:
                self.drop(name, but=rows[name])
            yield batch

    def _blocks_span(
        self, tables: Mapping[ChainStep, Mapping[int, TableRows]], name: str, rows: range
    ) -> range | None:
        """The bytes of the blocks that some rows touch, or None if the tensor is read whole."""
        number = self.numbers[name]
        steps = [step for step in tables if step.parts(len(self.headers)).file[number] != NO_FILE]
        if not rows or any(number not in tables[step] for step in steps):
            return None
        nbytes = self._sizes_bytes[name]
        bounds = block_bounds(nbytes, of_patch=steps[-1].is_patch)
        blocks = blocks_over(bounds, self._span_of(name, rows))
        span = range(bounds[blocks.start], bounds[blocks.stop])
        return span if len(span) < nbytes else None

    def _block_reads(
        self, step: ChainStep, tables: Mapping[int, TableRows], spans: Mapping[str, range]
    ) -> _PartReads:
        """Fetch one step's block tables, and return its reads for those spans of the tensors."""
        parts = step.parts(len(self.headers))
        entries = {}
        table_reads = []
        for name in spans:
            if parts.file[self.numbers[name]] != NO_FILE:
                key, offset_bytes, rows = tables[self.numbers[name]]
                entries[name] = np.empty(rows, BLOCK_ENTRY)
                table_reads.append(RangeRead(key, offset_bytes, entries[name].view(np.uint8).data))
        self._fill(step, table_reads)

        reads = []
        digests = []
        for (name, table), table_read in zip(entries.items(), table_reads, strict=True):
            number = self.numbers[name]
            ends = [0, *table["end_bytes"].tolist()]
            is_in_order = ends == sorted(ends) and ends[-1] == parts.nbytes[number]
            if not is_in_order or table["digest"].sum() != parts.digest[number]:
                raise step.damage(table_read.key, "has been altered")
            span = spans[name]
            blocks = blocks_over(
                block_bounds(self._sizes_bytes[name], of_patch=step.is_patch), span
            )
            reads.append((number, ends[blocks.start], ends[blocks.stop], span.start, span.stop))
            digests.append(table["digest"][blocks.start : blocks.stop].sum())
        tensor, stored_begin, stored_end, begin, end = np.array(reads, np.int64).reshape(-1, 5).T
        return _PartReads(
            tensor, stored_begin, stored_end, begin, end, np.array(digests, np.uint64)
        )

    # One step

    def _fill(self, step: ChainStep, reads: Sequence[RangeRead]) -> None:
        try:
            self._history.store.fill(reads)
        except PydistError:
            # The listing tells a damaged version from a store that is only away.
            step.require_files()
            raise
        self.read_bytes += sum(len(read.into) for read in reads)

    def _take_step(self, step: ChainStep, reads: _PartReads) -> None:
        """Carry out one step's reads, apply the records among them, and check the results.

        Records are all fetched first. So if a patch is out of reach, as the newest most often is,
        the tensors still hold the version before.
        """
        tensors = reads.tensor
        if not len(tensors):
            return
        all_files, all_offsets, all_sizes, _ = step.parts(len(self.headers))
        file = all_files[tensors]
        part_offsets = all_offsets[tensors]
        part_sizes = all_sizes[tensors]

        def require(is_right: NDArray[np.bool_], fault: str) -> None:
            if not is_right.all():
                row = is_right.argmin()
                raise step.damage(step.keys[file[row]], fault.format(self._names[tensors[row]]))

        require(part_sizes <= self.nbytes[tensors], "has too much for {}")
        if not step.is_patch:
            # A manifest may claim any size, and no memory is to be touched on its word alone.
            _ = step.listing

        # A part as long as its tensor is the tensor itself, and is read into place.
        has_records = part_sizes < self.nbytes[tensors]
        record_sizes = (reads.stored_end - reads.stored_begin)[has_records]
        record_offsets = (part_offsets + reads.stored_begin)[has_records]
        record_reads, records, record_begins = _joined_reads(
            step.keys, file[has_records], record_offsets, record_sizes
        )
        self._fill(step, record_reads)

        for number in tensors.tolist():
            self._versions.pop(self._names[number], None)
        held_at = self._begins[tensors]
        in_place = np.column_stack(
            [file, part_offsets + reads.begin, held_at + reads.begin, held_at + reads.end]
        )
        held = self.snapshot.array.data
        self._fill(
            step,
            [
                RangeRead(step.keys[number], offset_bytes, held[begin:end])
                for number, offset_bytes, begin, end in in_place[~has_records].tolist()
            ],
        )

        is_right = np.ones(len(tensors), bool)
        is_right[has_records] = self._patch(
            tensors[has_records], records, record_begins, record_sizes
        )
        is_right &= self.digests(tensors, reads.begin, reads.end) == reads.digest
        require(is_right, "has been altered: it gives {} the wrong digest")

    def _patch(self, tensors: Ints, records: Bytes, begins: Ints, sizes: Ints) -> NDArray[np.bool_]:
        """Apply each tensor's range of the records, and return whether that fitted it."""
        rows = np.column_stack([self._begins[tensors], self.nbytes[tensors], begins, sizes])
        has_fitted = np.empty(len(tensors), bool)
        for dtype, alike in indices_by_key(self._dtypes[tensors]):
            has_fitted[alike] = _native.apply_records(
                self.snapshot.array, records, rows[alike], form_of(dtype), torch.get_num_threads()
            )
        return has_fitted
