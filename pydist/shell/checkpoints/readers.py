"""Finds the reader for a checkpoint. The first of them is here: safetensors."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pydist.core.errors import PydistError
from pydist.core.formats.checkpoint import Stored, headers_in
from pydist.core.formats.versions import MANIFESTS
from pydist.core.layouts.kinds.unsharded import Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.contents import Contents
from pydist.shell.checkpoints.dcp import read_dcp
from pydist.shell.checkpoints.folder import PathLike, read_folder
from pydist.shell.checkpoints.published import Published
from pydist.shell.checkpoints.torch_dist import read_torch_dist
from pydist.shell.checkpoints.verl import read_verl
from pydist.shell.stores.history import History, is_url, store_at
from pydist.shell.stores.local import Local
from pydist.shell.stores.store import Store

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class _Safetensors(Contents):
    stored: Mapping[str, Stored]

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        from pydist.tensors.running.unsharded import source_of

        return source_of(self.whole(), reading, ranks)

    def whole(self) -> "Mapping[str, Tensor]":
        from pydist.shell.checkpoints.mapping import mapped

        return mapped(self.stored)

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        from pydist.tensors.copying.storage import forget

        for name, tensor in tensors.items():
            if not name.endswith(SCALE):  # That may have been widened, into memory of our own.
                forget(tensor)


def of_safetensors(
    config: dict[str, object] | None, stored: Mapping[str, Stored] | None
) -> Contents:
    files = frozenset(Path(tensor.file) for tensor in (stored or {}).values())
    return _Safetensors(config, None if stored is None else headers_in(stored), files, stored or {})


Reader: TypeAlias = Callable[[Path, ModelSpec | None], Contents | None]
"""It gets a folder and any model that the caller knows, and returns None for another format."""
READERS: list[Reader] = [read_torch_dist, read_dcp, read_verl]


def contents_of(path: Path, model: ModelSpec | None = None) -> Contents:
    """Where a folder has several formats, safetensors counts."""
    if path.is_dir() and not holds_checkpoint(Local(path)):
        for contents in filter(None, (read(path, model) for read in READERS)):
            return contents
    return of_safetensors(*read_folder(path))


def holds_checkpoint(store: Store) -> bool:
    return any(name.endswith(".safetensors") for name in store.files(""))


def published(place: PathLike, revision: int | str | None) -> Contents | None:
    """None unless it is a URL, or a folder in which versions have been published."""
    if not is_url(place) and not os.path.isdir(Path(place).expanduser() / MANIFESTS):
        return None
    history = History(store := store_at(place))
    if holds_checkpoint(store):
        if history.numbers:
            raise PydistError(f"{place} has both published versions and a checkpoint; move one")
        if not is_url(place):
            return None
    return Published.of(history, history.find(revision))
