"""What must be read to bring tensors to a published version. No weights are read here.

A tensor gets to a version by a *chain* of steps: either the patches since the version that it
holds, or an anchor and the patches after that.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydist.checkpoint.formats.blocks import BLOCK_ENTRY, blocks_of, table_name
from pydist.checkpoint.formats.versions import (
    Manifest,
    PartsByFile,
    least_sizes_bytes,
    parts_nbytes,
)
from pydist.checkpoint.storage.base import FileInfo
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.memo import remembered

NO_FILE = -1


class StepParts(NamedTuple):
    """Each tensor's part of a step's files, by the tensor's number."""

    file: Ints
    """An index into `ChainStep.keys`, or NO_FILE for a tensor that the step leaves unchanged."""
    offset_bytes: Ints
    nbytes: Ints
    digest: NDArray[np.uint64]


class TableRows(NamedTuple):
    """Where a tensor's rows are in a block table."""

    key: str
    offset_bytes: int
    rows: int


class ChainStep:
    """What must be read for one version: its anchor, or its patch.

    Attributes:
        keys: Those of its files.
    """

    def __init__(self, history: VersionHistory, manifest: Manifest, *, is_patch: bool) -> None:
        self._history = history
        self.manifest = manifest
        self.is_patch = is_patch
        anchor_parts = manifest.anchor.parts if manifest.anchor else None
        self._files: PartsByFile = (manifest.patch if is_patch else anchor_parts) or {}
        self.nbytes = parts_nbytes(self._files)
        self._table_rows: dict[int, TableRows] | None = None
        self.keys = [f"{manifest.folder}/{file_name}" for file_name in self._files]

    @remembered
    def parts(self, tensor_count: int) -> StepParts:
        """The parts of a model that has so many tensors."""
        file, offset_bytes, nbytes = np.full((3, tensor_count), NO_FILE)
        digest = np.zeros(tensor_count, np.uint64)
        for number, file_parts in enumerate(self._files.values()):
            tensors, offsets, sizes, digests = (
                list(map(itemgetter(column), file_parts)) for column in range(4)
            )
            rows = np.array([tensors, offsets, sizes], np.int64)
            is_known = rows[0] < tensor_count
            known = rows[0, is_known]
            file[known] = number
            offset_bytes[known], nbytes[known] = rows[1:, is_known]
            digest[known] = np.frombuffer(bytes.fromhex("".join(digests)), ">u8")[is_known]
        return StepParts(file, offset_bytes, nbytes, digest)

    def require_files(self) -> dict[str, FileInfo]:
        """List the version's folder, and refuse it if one of this step's files is gone or cut."""
        return self._history.require_files(self.manifest, least_sizes_bytes(self._files))

    @cached_property
    def listing(self) -> dict[str, FileInfo]:
        """The result of `require_files`, which is asked for once."""
        return self.require_files()

    def damage(self, key: str, fault: str) -> DamagedVersionError:
        """The error about one of this step's files."""
        path = self._history.store.path(key)
        return DamagedVersionError.of(self.manifest.number, f"{path} {fault}")

    def table_rows(self, sizes_bytes: Ints) -> dict[int, TableRows]:
        """Where each tensor's blocks are listed, of those that have a table of the right size.

        `sizes_bytes` has each tensor's size, by its number.
        """
        if self._table_rows is None:
            self._table_rows = self._find_table_rows(sizes_bytes)
        return self._table_rows

    def _find_table_rows(self, sizes_bytes: Ints) -> dict[int, TableRows]:
        block_counts, _, _ = blocks_of(sizes_bytes, of_patch=self.is_patch)
        found: dict[int, TableRows] = {}
        for file_name, file_parts in self._files.items():
            table = self.listing.get(table_name(file_name))
            tensors = np.fromiter(map(itemgetter(0), file_parts), np.int64)
            if table is None or tensors.max(initial=0) >= len(sizes_bytes):
                continue
            tensors = tensors[block_counts[tensors] > 1]  # A tensor of one block needs no row.
            rows = block_counts[tensors]
            if rows.sum() * BLOCK_ENTRY.itemsize != table.nbytes:
                continue
            key = f"{self.manifest.folder}/{table_name(file_name)}"
            offsets_bytes = (np.cumsum(rows) - rows) * BLOCK_ENTRY.itemsize
            for tensor, *place in np.column_stack([tensors, offsets_bytes, rows]).tolist():
                found[tensor] = TableRows(key, *place)
        return found


def _patch_steps(history: VersionHistory, manifests: Iterable[Manifest]) -> list[ChainStep]:
    return [ChainStep(history, manifest, is_patch=True) for manifest in manifests]


def chain_to(
    history: VersionHistory, headers: Headers, held: Manifest | None, wanted: Manifest
) -> list[ChainStep]:
    """The patches from what is held, unless one is gone or an anchor would be less to read."""
    first, *later = history.from_anchor(wanted, held)
    patches = _patch_steps(history, later)
    if held and first.folder == held.folder:
        return patches

    assert first.anchor is not None
    if first.anchor.headers != headers:
        raise PydistError(f"version {wanted.version} has other tensors than the one before")
    whole = ChainStep(history, first, is_patch=False)
    earlier = _patches_up_to(history, first, held, whole.nbytes) if held else None
    return [*(earlier or [whole]), *patches]


def _patches_up_to(
    history: VersionHistory, anchor: Manifest, held: Manifest, most_bytes: int
) -> list[ChainStep] | None:
    """The patches from an older version to an anchor, if all exist and are small enough."""
    steps: list[ChainStep] = []
    total_bytes = 0
    manifest = anchor
    with suppress(DamagedVersionError):  # An older version may have been pruned.
        while manifest.number > held.number and manifest.patch is not None:
            steps.append(ChainStep(history, manifest, is_patch=True))
            total_bytes += steps[-1].nbytes
            if total_bytes > most_bytes:
                break
            if manifest.base == held.folder:
                return steps[::-1]
            manifest = history.base_of(manifest)
    return None
