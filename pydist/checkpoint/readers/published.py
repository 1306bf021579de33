"""Reads a published version. Its tensors are put together on the host when they are asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from pydist.checkpoint.formats.file_names import CONFIG, INDEX
from pydist.checkpoint.formats.packing import packed
from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.base import CheckpointReader, RowRanges
from pydist.checkpoint.readers.huggingface import without_file_name
from pydist.checkpoint.readers.mapping import view_of_stored
from pydist.checkpoint.storage.history import VersionHistory
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.schema import json_object

if TYPE_CHECKING:
    from torch import Tensor

    from pydist.checkpoint.storage.local_copy import HostModel


@dataclass(frozen=True, eq=False)
class PublishedReader(CheckpointReader):
    """Reads one published version, by fetching its anchor and applying the patches since."""

    history: VersionHistory
    manifest: Manifest
    anchor_files: Mapping[str, bytes]
    """The anchor's small files, other than its config and its index."""
    progress: bool | None

    @classmethod
    def of(cls, history: VersionHistory, manifest: Manifest, progress: bool | None = False) -> Self:
        """Open a version. Its config and its headers are those of its anchor."""
        first = history.from_anchor(manifest)[0]
        assert first.anchor is not None
        files = history.aux_files(first)
        config = without_file_name(json_object(files[CONFIG], CONFIG)) if CONFIG in files else None
        aux_files = {name: data for name, data in files.items() if name not in (CONFIG, INDEX)}
        return cls(
            config, first.anchor.tensors, frozenset(), history, manifest, aux_files, progress
        )

    @cached_property
    def _host_model(self) -> "HostModel":
        """The host memory in which tensors are put together. Only what is fetched takes room."""
        from pydist.checkpoint.storage.local_copy import HostModel

        return HostModel(self.history, self.headers or {})

    def revision(self) -> str:
        return self.manifest.folder

    def aux_files(self) -> Mapping[str, bytes]:
        return self.anchor_files

    def hold(self, wanted: RowRanges) -> None:
        """Fetch the wanted tensors and rows, and free all others."""
        self._host_model.hold(wanted, self.manifest, self.progress)

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.reshard.executor.unsharded import source_of

        names = reading.names.values()
        if reading.widens_scales:  # `source_of` then reads the scales at once.
            scales = [name for name in names if name.endswith(SCALE_SUFFIX)]
            self._host_model.bring(scales, self.manifest)
        return source_of({name: self._host_model.tensor(name) for name in names}, reading, ranks)

    def source_to_load(
        self, reading: Reading, ranks: Iterable[int]
    ) -> "tuple[Layout, dict[str, Tensor]]":
        files = None if reading.widens_scales else packed(reading, self._host_model.stored(), ranks)
        if files is None:
            return self.source(reading, ranks)
        memory = self._host_model.snapshot.array
        return files.layout, {name: view_of_stored(memory, run) for name, run in files.runs.items()}

    def whole(self) -> "Mapping[str, Tensor]":
        self.hold(dict.fromkeys(self._host_model.headers))
        return {name: self._host_model.tensor(name) for name in self._host_model.headers}
