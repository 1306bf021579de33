"""Readers of checkpoints. Each gives a config, the tensors' headers, and their bytes in a layout.

A reader opens no more than headers until it is asked for bytes, and only then needs torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydist.core.formats.checkpoint import Stored, headers_in
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import SCALE
from pydist.shell.checkpoints.folder import read_folder

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Contents(ABC):
    config: dict[str, object] | None
    headers: Headers | None
    """Of whole tensors, by their stored names. None if there is only a config."""
    files: frozenset[Path]

    @abstractmethod
    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        """The tensors that `reading` names, as read-only views, in a layout that all ranks hold."""

    @abstractmethod
    def whole(self) -> "Mapping[str, Tensor]":
        """For transformers' own loader, which takes nothing else."""

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:  # noqa: B027
        """These of `source`'s are not needed for now, and their memory may go."""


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


READERS: list[Callable[[Path], Contents | None]] = [lambda path: of_safetensors(*read_folder(path))]
"""Each returns None for a path that is not in its format. The last takes any."""


def contents_of(path: Path) -> Contents:
    return next(filter(None, (read(path) for read in READERS)))
