"""Tensors on the host, brought to a published version and checked against its digests.

Tensors take the steps of their chain a batch at a time. Most are read whole. A tensor of which only
some rows are wanted is read by the blocks that those rows touch, if its steps have block tables.
"""

import itertools
import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pydist import _native
from pydist.checkpoint.formats.blocks import BLOCK_ENTRY, block_bounds, blocks_over
from pydist.checkpoint.formats.versions import Manifest, parse_records
from pydist.checkpoint.storage.base import RangeRead
from pydist.checkpoint.storage.chains import ChainStep, TableRows, chain_to
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.checkpoint.storage.threads import in_runs, map_in_threads
from pydist.copy.memory import DTYPES
from pydist.core.dtypes import CODES, itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.snapshot import Bytes, Snapshot, apply_patch
from pydist.reshard.executor.progress import progress_bar

_BATCH_BYTES = 256 << 20
_DIGEST_MODULUS = 1 << 64


def digest_within(data: Bytes, begin_bytes: int, end_bytes: int) -> int:
    """What some bytes of a tensor add to its digest. They begin on a word of four."""
    words_end = end_bytes // 4 * 4
    digest = _native.digest(data[begin_bytes:words_end], 4, begin_bytes // 4)
    if words_end < end_bytes:
        digest += _native.digest(data[words_end:end_bytes], 1, words_end)
    return digest % _DIGEST_MODULUS


def block_digests(data: Bytes, *, of_patch: bool) -> list[int]:
    """The digest of each of a tensor's blocks."""
    bounds = block_bounds(len(data), of_patch=of_patch)
    return [digest_within(data, begin, end) for begin, end in itertools.pairwise(bounds)]


def joined_digest(digests: Iterable[int]) -> str:
    """The digest of some blocks together, as a manifest writes it."""
    return f"{sum(digests) % _DIGEST_MODULUS:016x}"


def patch_tensor(data: Bytes, patch: memoryview, dtype: str) -> None:
    """Apply a tensor's records to its bytes. After an error the bytes mean nothing."""
    for span, record in parse_records(patch, len(data)):
        page = data[span]
        if len(record) == len(page):  # A record as long as its page is the page itself.
            page.data[:] = record
        else:
            apply_patch(page, record, form_of(CODES[dtype]))


class _PartRead(NamedTuple):
    """What one step reads for one tensor, and how the result is checked."""

    name: str
    stored: RangeRead
    is_records: bool
    """Whether the read brings records. Otherwise it brings the tensor's bytes, into place."""
    span: range
    """The bytes of the tensor that the read gives new values."""
    digest: str
    """The digest of that span afterwards."""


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
        return in_runs(names, self._sizes_bytes.__getitem__, _BATCH_BYTES)

    def hold(
        self, wanted: Mapping[str, range | None], manifest: Manifest, progress: bool | None = False
    ) -> None:
        """Bring some rows of some tensors to a version, and free all others. None is all rows.

        `progress` is as `shown` is for `progress_bar`.
        """
        for name in self._in_memory - wanted.keys():
            self.drop(name)
        self._in_memory = set(wanted)
        partial_rows = {name: rows for name, rows in wanted.items() if rows is not None}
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
        for step in chain:
            self._take_step(step, self._whole_reads(step, names))
            self._versions |= dict.fromkeys(names, step.manifest)

    def _whole_reads(self, step: ChainStep, names: Iterable[str]) -> list[_PartRead]:
        """The reads of one step for whole tensors. A tensor that it leaves unchanged has none."""
        reads = []
        for name in names:
            if self.numbers[name] in step.parts:
                _, part = step.parts[self.numbers[name]]
                span = range(self._sizes_bytes[name])
                reads.append(self._part_read(step, name, range(part.nbytes), span, part.digest))
        return reads

    # Rows of tensors

    def _bringing_rows(self, rows: Mapping[str, range], wanted: Manifest) -> Iterator[list[str]]:
        """Bring some rows of some tensors to a version, and yield each batch once it is right.

        The tensors' other rows are dropped, and so the tensors count as holding no version.
        """
        if not rows:
            return
        chain = self._chain(None, wanted)
        sizes_bytes = list(self._sizes_bytes.values())
        tables = {step: step.table_rows(sizes_bytes) for step in chain}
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
        steps = [step for step in tables if number in step.parts]
        if not rows or any(number not in tables[step] for step in steps):
            return None
        nbytes = self._sizes_bytes[name]
        bounds = block_bounds(nbytes, of_patch=steps[-1].is_patch)
        blocks = blocks_over(bounds, self._span_of(name, rows))
        span = range(bounds[blocks.start], bounds[blocks.stop])
        return span if len(span) < nbytes else None

    def _block_reads(
        self, step: ChainStep, tables: Mapping[int, TableRows], spans: Mapping[str, range]
    ) -> list[_PartRead]:
        """Fetch one step's block tables, and return its reads for those spans of the tensors."""
        entries = {}
        table_reads = []
        for name in spans:
            if self.numbers[name] in step.parts:
                key, offset_bytes, rows = tables[self.numbers[name]]
                entries[name] = np.empty(rows, BLOCK_ENTRY)
                table_reads.append(RangeRead(key, offset_bytes, entries[name].view(np.uint8).data))
        self._fill(step, table_reads)

        reads = []
        for (name, table), table_read in zip(entries.items(), table_reads, strict=True):
            _, part = step.parts[self.numbers[name]]
            digests = table["digest"].tolist()
            ends = [0, *table["end_bytes"].tolist()]
            is_in_order = ends == sorted(ends) and ends[-1] == part.nbytes
            if not is_in_order or joined_digest(digests) != part.digest:
                raise step.damage(table_read.key, "has been altered")
            bounds = block_bounds(self._sizes_bytes[name], of_patch=step.is_patch)
            blocks = blocks_over(bounds, spans[name])
            stored = range(ends[blocks.start], ends[blocks.stop])
            digest = joined_digest(digests[blocks.start : blocks.stop])
            reads.append(self._part_read(step, name, stored, spans[name], digest))
        return reads

    # One step

    def _part_read(
        self, step: ChainStep, name: str, stored: range, span: range, digest: str
    ) -> _PartRead:
        """The read of the bytes `stored` of a tensor's part, which give its `span` new values."""
        key, part = step.parts[self.numbers[name]]
        data = self.data(name)
        if part.nbytes > len(data):
            raise step.damage(key, f"has too much for {name}")
        # A part as long as its tensor is the tensor itself, and is read into place.
        is_records = part.nbytes < len(data)
        if not is_records:
            stored = span
        into = np.empty(len(stored), np.uint8) if is_records else data[span.start : span.stop]
        read = RangeRead(key, part.offset_bytes + stored.start, into.data)
        return _PartRead(name, read, is_records, span, digest)

    def _fill(self, step: ChainStep, reads: Sequence[RangeRead]) -> None:
        try:
            self._history.store.fill(reads)
        except PydistError:
            # The listing tells a damaged version from a store that is only away.
            step.require_files()
            raise
        self.read_bytes += sum(len(read.into) for read in reads)

    def _take_step(self, step: ChainStep, reads: Sequence[_PartRead]) -> None:
        """Carry out one step's reads, apply the records among them, and check the results.

        Records are all fetched first. So if a patch is out of reach, as the newest most often is,
        the tensors still hold the version before.
        """
        if not reads:
            return
        if not step.is_patch:
            # A manifest may claim any size, and no memory is to be touched on its word alone.
            _ = step.listing
        self._fill(step, [read.stored for read in reads if read.is_records])
        for read in reads:
            self._versions.pop(read.name, None)
        self._fill(step, [read.stored for read in reads if not read.is_records])
        map_in_threads(partial(self._patch_and_check, step), reads, lambda read: len(read.span))

    def _patch_and_check(self, step: ChainStep, read: _PartRead) -> None:
        data = self.data(read.name)
        with suppress(PydistError):
            if read.is_records:
                _, dtype = self.headers[read.name]
                patch_tensor(data, read.stored.into, dtype)
            digest = digest_within(data, read.span.start, read.span.stop)
            if joined_digest([digest]) == read.digest:
                return
        fault = f"has been altered: it gives {read.name} the wrong digest"
        raise step.damage(read.stored.key, fault)
