"""What a checkpoint's reader gives: a config, the tensors' headers, and their bytes in a layout.

A reader opens no more than headers until it is asked for bytes, and only then needs torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

Rows: TypeAlias = Mapping[str, range | None]
"""By stored name, a range along the first dim, or None for all of a tensor."""


@dataclass(frozen=True, eq=False)
class Contents(ABC):
    config: dict[str, object] | None
    headers: Headers | None
    """Of whole tensors, by their stored names. None if there is only a config."""
    files: frozenset[Path]

    def required_headers(self, path: object) -> Headers:
        """`headers`, or an error that says why there are none."""
        if self.headers is None:
            raise PydistError(f"{path} has no safetensors file")
        return self.headers

    @abstractmethod
    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        """The tensors that `reading` names, as read-only views, in a layout that all ranks hold."""

    @abstractmethod
    def whole(self) -> "Mapping[str, Tensor]":
        """For transformers' own loader, which takes nothing else."""

    def revision(self) -> str | None:
        """Which it is, of several that one path has in turn."""
        return None

    def companions(self) -> Mapping[str, bytes] | None:
        """The small files that go with the model. None if they are those that lie beside it."""
        return None

    def hold(self, wanted: Rows) -> None:  # noqa: B027
        """Until the next call, only these are read through `source`'s tensors."""

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:  # noqa: B027
        """These of `source`'s are not needed for now, and their memory may go."""
