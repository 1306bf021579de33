"""Whole tensors on the host, brought to a published version and checked against its digests.

A tensor gets to a version by a chain of steps: either the patches since the version that it holds,
or an anchor and the patches after that.
"""

import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.checkpoint.formats.versions import (
    FilePart,
    Manifest,
    PartsByFile,
    parse_records,
    parts_nbytes,
)
from pydist.checkpoint.storage.base import RangeRead
from pydist.checkpoint.storage.history import VersionHistory
from pydist.copy.memory import DTYPES
from pydist.core.dtypes import CODES, itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import round_up
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.planning.pages import form_of
from pydist.reshard.codecs.snapshot import Bytes, Snapshot, apply_patch, digest_of

_BATCH_BYTES = 256 << 20


def tensor_digest(data: Bytes) -> str:
    """A tensor's digest, as a manifest has it."""
    return f"{digest_of(data):016x}"


def patch_tensor(data: Bytes, patch: memoryview, dtype: str) -> None:
    """Apply a tensor's records to its bytes. After an error the bytes mean nothing."""
    for span, record in parse_records(patch, len(data)):
        page = data[span]
        if len(record) == len(page):  # A record as long as its page is the page itself.
            page.data[:] = record
        else:
            apply_patch(page, record, form_of(CODES[dtype]))


class _ChainStep(NamedTuple):
    """What must be read for one version: its anchor, or its patch."""

    parts: Mapping[int, tuple[str, FilePart]]
    """By the tensor's number, the key of a file and the tensor's part of it."""
    nbytes: int


def _step_of(manifest: Manifest, parts: PartsByFile | None) -> _ChainStep:
    by_tensor = {}
    for file_name, file_parts in (parts or {}).items():
        key = f"{manifest.folder}/{file_name}"
        for part in file_parts:
            by_tensor[part.tensor] = (key, part)
    return _ChainStep(by_tensor, parts_nbytes(parts))


def _patch_steps(manifests: Iterable[Manifest]) -> list[_ChainStep]:
    return [_step_of(manifest, manifest.patch) for manifest in manifests]


class _PartRead(NamedTuple):
    """One tensor's part of a file, and the memory into which it is read."""

    name: str
    key: str
    part: FilePart
    into: memoryview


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

    def data(self, name: str) -> Bytes:
        return self.snapshot.data(name)

    def tensor(self, name: str) -> Tensor:
        shape, dtype = self.headers[name]
        return self.snapshot.tensor(name).view(DTYPES[CODES[dtype]]).view(shape)

    def holds(self, name: str) -> bool:
        return name in self._versions

    def drop(self, name: str, but: range = range(0)) -> None:
        """Give a tensor's memory back, except that of the rows in `but`."""
        self._versions.pop(name, None)
        shape, _ = self.headers[name]
        nbytes = self._sizes_bytes[name]
        rows = max(shape[0], 1) if shape else 1
        row_bytes = nbytes // rows
        # Memory goes back in whole pages, so the kept rows are widened to those.
        kept_begin = but.start * row_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        kept_end = round_up(but.stop * row_bytes, mmap.PAGESIZE)
        self.snapshot.discard(name, 0, kept_begin)
        self.snapshot.discard(name, kept_end, nbytes)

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

    def bring(self, names: Collection[str], wanted: Manifest) -> None:
        """Bring some tensors to a version."""
        list(self.bringing(names, wanted))

    def bringing(self, names: Collection[str], wanted: Manifest) -> Iterator[list[str]]:
        """As `bring`, but yield each batch once it is right.

        After an error, the next call reads only what is still missing.
        """
        names_by_version: dict[str | None, list[str]] = {}
        for name in names:
            held = self._versions.get(name)
            names_by_version.setdefault(held.folder if held else None, []).append(name)

        for alike in names_by_version.values():
            chain = self._chain(self._versions.get(alike[0]), wanted)
            for batch in self.batches(alike):
                # Until the whole chain is done, these tensors hold no version.
                for name in batch:
                    self._versions.pop(name, None)
                for step in chain:
                    self._take_step(step, batch)
                self._versions |= dict.fromkeys(batch, wanted)
                yield batch

    def _chain(self, held: Manifest | None, wanted: Manifest) -> list[_ChainStep]:
        """The patches from what is held, unless one is gone or an anchor would be less to read."""
        anchor, *later = self._history.from_anchor(wanted)
        assert anchor.anchor is not None
        if anchor.anchor.headers != self.headers:
            raise PydistError(f"version {wanted.version} has other tensors than the one before")
        if held and any(manifest.folder == held.folder for manifest in (anchor, *later)):
            return _patch_steps(manifest for manifest in later if manifest.number > held.number)

        whole = _step_of(anchor, anchor.anchor.parts)
        earlier = self._patches_up_to(anchor, held, whole.nbytes) if held else None
        return [*(earlier or [whole]), *_patch_steps(later)]

    def _patches_up_to(
        self, anchor: Manifest, held: Manifest, most_bytes: int
    ) -> list[_ChainStep] | None:
        """The patches from an older version to an anchor, if all exist and are small enough."""
        steps: list[_ChainStep] = []
        manifest = anchor
        with suppress(PydistError):  # An older version may have been pruned.
            while manifest.number > held.number and manifest.patch is not None:
                steps.insert(0, _step_of(manifest, manifest.patch))
                if sum(step.nbytes for step in steps) > most_bytes:
                    break
                if manifest.base == held.folder:
                    return steps
                manifest = self._history.base_of(manifest)
        return None

    def _take_step(self, step: _ChainStep, names: Sequence[str]) -> None:
        """Read and apply one version's parts of some tensors. A tensor with none is unchanged."""
        reads = []
        for name in names:
            if self.numbers[name] not in step.parts:
                continue
            key, part = step.parts[self.numbers[name]]
            data = self.data(name)
            if part.nbytes > len(data):
                raise PydistError(f"{self._history.store.path(key)} has too much for {name}")
            # A part as long as its tensor is the tensor itself, and is read into place.
            into = data if part.nbytes == len(data) else np.empty(part.nbytes, np.uint8)
            reads.append(_PartRead(name, key, part, into.data))
        self._history.store.fill(
            RangeRead(read.key, read.part.offset_bytes, read.into) for read in reads
        )
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(self._patch_and_check, reads))

    def _patch_and_check(self, read: _PartRead) -> None:
        data = self.data(read.name)
        with suppress(PydistError):
            if read.part.nbytes < len(data):
                _, dtype = self.headers[read.name]
                patch_tensor(data, read.into, dtype)
            if tensor_digest(data) == read.part.digest:
                return
        path = self._history.store.path(read.key)
        raise PydistError(f"{path} has been altered: it gives {read.name} the wrong digest")
