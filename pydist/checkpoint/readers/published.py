"""Reads a published version. Its tensors are put together on the host when they are asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.contents import CheckpointReader, Rows
from pydist.checkpoint.readers.folder import CONFIG, INDEX, without_file_name
from pydist.checkpoint.storage.history import History
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE
from pydist.core.schema import json_object

if TYPE_CHECKING:
    from torch import Tensor

    from pydist.checkpoint.storage.local_copy import HostModel


@dataclass(frozen=True, eq=False)
class Published(CheckpointReader):
    history: History
    manifest: Manifest
    others: Mapping[str, bytes]

    @classmethod
    def of(cls, history: History, manifest: Manifest) -> "Published":
        first = history.from_anchor(manifest)[0]
        assert first.anchor is not None
        files, headers = history.companions(first), first.anchor.tensors
        config = without_file_name(json_object(files[CONFIG], CONFIG) if CONFIG in files else None)
        others = {name: data for name, data in files.items() if name not in (CONFIG, INDEX)}
        return cls(config, headers, frozenset(), history, manifest, others)

    @cached_property
    def _tensors(self) -> "HostModel":
        from pydist.checkpoint.storage.local_copy import HostModel

        return HostModel(self.history, self.headers or {})

    def revision(self) -> str:
        return self.manifest.folder

    def companions(self) -> Mapping[str, bytes]:
        return self.others

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.reshard.executor.unsharded import source_of

        names = reading.names.values()
        if reading.widens_scales:  # That reads them now.
            self._tensors.bring([name for name in names if name.endswith(SCALE)], self.manifest)
        return source_of({name: self._tensors.tensor(name) for name in names}, reading, ranks)

    def whole(self) -> "Mapping[str, Tensor]":
        self.hold(dict.fromkeys(self._tensors.headers))
        return {name: self._tensors.tensor(name) for name in self._tensors.headers}

    def hold(self, wanted: Rows) -> None:
        copy = self._tensors
        for name in filter(copy.holds, copy.headers.keys() - wanted.keys()):
            copy.drop(name)
        for batch in copy.bringing(wanted, self.manifest):
            for name in batch:
                if (rows := wanted[name]) is not None:
                    copy.drop(name, but=rows)
