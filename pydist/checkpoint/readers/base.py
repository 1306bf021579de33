"""What a checkpoint's reader gives: a config, the tensors' headers, and their bytes in a layout.

A reader opens no more than headers until it is asked for bytes, and only then needs torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from pydist.checkpoint.readers.stamps import Stamps, changed_files, rewritten_files
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

Rows: TypeAlias = Mapping[str, range | None]
"""By stored name, a range along the first dim, or None for all of a tensor."""


@dataclass(frozen=True, eq=False)
class CheckpointReader(ABC):
    config: dict[str, object] | None
    headers: Headers | None
    """Of whole tensors, by their stored names. None if there is only a config."""
    files: frozenset[Path]
    stamps: Stamps = field(default_factory=dict, kw_only=True)
    """Of its files, from before they were read."""

    def checked(self, allow_different: Collection[str]) -> Self:
        """The contents, once what the files say of themselves has been found to fit the config."""
        return self

    def entry(self, name: str) -> Self:
        """The contents for one of several modules that the files hold."""
        raise PydistError(
            f"entry={name!r} is for a DCP folder with several modules, and this checkpoint has one"
        )

    def unread(self) -> Collection[str]:
        """Stored tensors that are not among the headers, since they have no Hugging Face name."""
        return ()

    def require_unchanged(self) -> None:
        """Refuse files that are no longer those whose headers were read. Call it once mapped."""
        if changed := changed_files(self.stamps):
            raise PydistError(
                f"{some(changed, 3)} changed while it was read, as another process saved there; "
                "try again, or save each step to a folder of its own"
            )

    def require_not_rewritten(self) -> None:
        """Raise if the mapped files were written in place. Call it once they have been copied."""
        if rewritten := rewritten_files(self.stamps):
            error = PydistError(
                f"another process wrote into {some(rewritten, 3)} while it was read, so the "
                "tensors may be a mixture of two saves; try again once that save has ended"
            )
            error.destination = "partial"
            raise error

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
