"""The interface that the reader of every checkpoint format implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

from pydist.checkpoint.readers.mapping import MappedFiles
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.storage.stamps import FileStamps, changed_files, rewritten_files
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import Headers, Reading
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

RowRanges: TypeAlias = Mapping[str, range | None]
"""By stored name, a range along the first dim, or None for all of a tensor."""


class ReadRequest(NamedTuple):
    """What a caller knows and wants of a folder. Most formats need only the model, if that."""

    model: ModelSpec | None = None
    """The caller's model, for a format whose files do not describe theirs."""
    revision: int | str | None = None
    """The published version that is wanted."""
    only_headers: bool = False
    """Whether no tensor will be read."""
    wants_state: bool = False
    """Whether a whole training state is wanted, and not just its model."""
    progress: bool | None = False
    """Whether a reader that fetches its tensors in `hold` shows a bar, as for `load_checkpoint`."""


@dataclass(frozen=True, eq=False)
class CheckpointReader(ABC):
    """One open checkpoint: its config, its tensors' headers, and their bytes as a layout.

    Every rank that reads has a reader of its own, and no call waits for another rank. A format must
    implement `source` and `whole`. The calls come in this order:

    As dispatch.py opens the checkpoint:
        1. The format's function in `READERS` reads the headers, and builds the reader.
        2. `checked` compares what the files say of themselves with the config.
        3. `entry` chooses a module, if the user has named one.

    Then, for a load or a conversion. Only from here on is torch needed:
        4. `required_headers`, from which the caller works out a `Reading`.
        5. `hold` announces the rows that this rank will read. A conversion calls it after `source`
           instead, once for each wave.
        6. `source` gives the stored tensors, or for a load `source_to_load`. If their names are
           unknown, `whole` does instead.
        7. `require_unchanged`, before the first byte is copied.
        8. `done_with`, if the caller wants to release what it has copied.
        9. `require_not_rewritten`, after the copy.
    """

    config: dict[str, object] | None
    """The model's config.json, if there is one."""
    headers: Headers | None
    """The shapes and dtypes of whole tensors, by stored name. None if there is only a config."""
    files: frozenset[StoredPath]
    """The files that hold the tensors."""
    stamps: FileStamps = field(default_factory=dict, kw_only=True)
    """The stamps of the files, from before they were read. dispatch.py fills them in."""
    maps: MappedFiles = field(default_factory=MappedFiles, kw_only=True, repr=False)
    """The maps of the files. Through them the caller fetches what it reads of a bucket's."""

    @property
    def is_remote(self) -> bool:
        """Whether the views that `source` and `whole` give must be fetched before they are read."""
        return any(file.storage.is_remote for file in self.files)

    @property
    def pager(self) -> MappedFiles | None:
        """What fetches those views, if they need that."""
        return self.maps if self.is_remote else None

    def checked(self, allow_different: Collection[str]) -> Self:
        """The reader, once the settings that its files record have been found to fit the config."""
        return self

    def entry(self, name: str) -> Self:
        """The reader for one of several modules that the files hold."""
        raise PydistError(
            f"entry={name!r} is for a DCP folder with several modules, and this checkpoint has one"
        )

    def required_headers(self, path: object) -> Headers:
        """`headers`, or an error that says why there are none."""
        if self.headers is None:
            raise PydistError(f"{path} has no safetensors file")
        return self.headers

    def hold(self, wanted: RowRanges) -> None:  # noqa: B027
        """Announce that only these rows are read through `source`'s tensors, until the next call.

        A reader may use this to fetch those rows, or to check them.
        """

    @abstractmethod
    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        """The tensors that `reading` names, as read-only views, and the layout that they form.

        In that layout, each of `ranks` holds everything.
        """

    def source_to_load(
        self, reading: Reading, ranks: Iterable[int]
    ) -> "tuple[Layout, dict[str, Tensor]]":
        """`source` for a load, whose local tensors may be any, such as formats/packing.py's."""
        return self.source(reading, ranks)

    @abstractmethod
    def whole(self) -> "Mapping[str, Tensor]":
        """Every stored tensor in one piece, for transformers' loader, which takes nothing else."""

    def require_unchanged(self) -> None:
        """Refuse files that are no longer those whose headers were read. Call it once mapped."""
        changed = changed_files(self.stamps)
        if changed:
            raise PydistError(
                f"{abbreviate(changed, 3)} changed while it was read, as another process saved "
                "there; try again, or save each step to a folder of its own"
            )

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:  # noqa: B027
        """Let the memory behind these of `source`'s tensors go. They may still be read again."""

    def require_not_rewritten(self) -> None:
        """Raise if the mapped files were written in place. Call it once they have been copied."""
        rewritten = rewritten_files(self.stamps)
        if rewritten:
            error = PydistError(
                f"another process wrote into {abbreviate(rewritten, 3)} while it was read, so the "
                "tensors may be a mixture of two saves; try again once that save has ended"
            )
            error.destination = "partial"
            raise error

    def unread(self) -> Collection[str]:
        """Stored tensors that are not among the headers, since they have no Hugging Face name."""
        return ()

    def revision(self) -> str | None:
        """A name that only these contents have, if the format gives each version one."""
        return None

    def aux_files(self) -> Mapping[str, bytes] | None:
        """The small files that go with the model. None if they are simply the files beside it."""
        return None
