"""Reads a published version. Its tensors are put together on the host when they are asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pydist.core.formats.versions import Manifest
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE
from pydist.core.schema import json_object
from pydist.shell.checkpoints.contents import Contents, Rows
from pydist.shell.checkpoints.folder import CONFIG, INDEX, without_file_name
from pydist.shell.stores.history import History

if TYPE_CHECKING:
    from torch import Tensor

    from pydist.shell.stores.replica import Replica


@dataclass(frozen=True, eq=False)
class Published(Contents):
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
    def _replica(self) -> "Replica":
        from pydist.shell.stores.replica import Replica

        return Replica(self.history, self.headers or {})

    def companions(self) -> Mapping[str, bytes]:
        return self.others

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.tensors.running.unsharded import source_of

        names = reading.names.values()
        if reading.widens_scales:  # That reads them now.
            self._replica.bring([name for name in names if name.endswith(SCALE)], self.manifest)
        return source_of({name: self._replica.tensor(name) for name in names}, reading, ranks)

    def whole(self) -> "Mapping[str, Tensor]":
        self.hold(dict.fromkeys(self._replica.headers))
        return {name: self._replica.tensor(name) for name in self._replica.headers}

    def hold(self, wanted: Rows) -> None:
        replica = self._replica
        for name in filter(replica.holds, replica.headers.keys() - wanted.keys()):
            replica.drop(name)
        for batch in replica.bringing(wanted, self.manifest):
            for name in batch:
                if (rows := wanted[name]) is not None:
                    replica.drop(name, but=rows)
