"""A checkpoint that another library has written, as a tree of chunked tensors and plain values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydist.checkpoint.readers.chunks import Maps
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.readers.folder import CONFIG, read_json, small_files_in, without_file_name
from pydist.checkpoint.readers.trees import Tensors, Tree, module_in
from pydist.core.dtypes import usual_dtype
from pydist.core.errors import PydistError
from pydist.core.geometry.runs import window_runs
from pydist.core.layouts.kinds.recut import Cutting, recut
from pydist.core.layouts.kinds.traced import Held, traced_layout
from pydist.core.layouts.kinds.unsharded import Headers, Reading, whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.config import with_dtype

if TYPE_CHECKING:
    from torch import Tensor


def config_folder(path: Path) -> Path | None:
    """verl and Megatron-Bridge keep a model's config in a folder of its own."""
    places = (path, path / "huggingface", path.parent / "huggingface")
    return next((place for place in places if (place / CONFIG).is_file()), None)


def config_in(path: Path) -> dict[str, object] | None:
    return without_file_name(read_json(place / CONFIG)) if (place := config_folder(path)) else None


@dataclass(frozen=True, eq=False)
class ChunkedReader(CheckpointReader):
    """Its tensors are by the names of a `state_dict()`. At first they are the model's."""

    path: Path
    tensors: Tensors
    tree: Callable[[int], Tree] = field(repr=False)
    """All that was saved, as a rank had it."""
    size: int = 1
    """The number of ranks that saved it."""
    is_flattened: bool = field(default=False, kw_only=True)
    """Whether the tree was saved leaf by leaf, as DCP saves, which loses what is empty."""

    @cached_property
    def maps(self) -> Maps:
        return Maps()

    def required_headers(self, path: object) -> Headers:
        return self.headers or self.entry("model").headers or {}

    def entry(self, name: str) -> Self:
        _, tensors = module_in(self.tree(0), name, self.path)
        return self.having(tensors).with_config(self.config)

    def headers_of(self, tensors: Tensors) -> Headers:
        return {name: (x.shape, x.dtype) for name, x in tensors.items()}

    def having(self, tensors: Tensors) -> Self:
        """The same files, for other tensors of the same kind."""
        return replace(self, tensors=tensors, headers=self.headers_of(tensors))

    def with_config(self, config: Mapping[str, object] | None) -> Self:
        """A trainer's config may have the dtype that it began with."""
        dtype = usual_dtype((self.headers or {}).values())
        return replace(self, config=with_dtype(dict(config), dtype) if config else None)

    def companions(self) -> Mapping[str, bytes]:
        return small_files_in(place) if (place := config_folder(self.path)) else {}

    def _base(self, reading: Reading) -> tuple[Layout, Tensors]:
        """A layout of whole tensors on rank 0, and those by its local names."""
        tensors = {name: self.tensors[key] for name, key in reading.names.items()}
        return whole_layout(reading.model, self.headers_of(tensors), [0]), tensors

    def _require_equal(self, tensors: Tensors, name: str, alias: str) -> None:
        ours, theirs = (tensors[x].views(x) for x in (name, alias))
        forms = ({key: view[2:] for key, view in its.items()} for its in (ours, theirs))
        if next(forms) == next(forms):
            is_equal = all(
                self.maps.data(x).equal(self.maps.data(theirs[key])) for key, x in ours.items()
            )
        else:
            is_equal = self.maps.whole(tensors[name], name).equal(
                self.maps.whole(tensors[alias], alias)
            )
        if not is_equal:
            raise PydistError(f"{alias} differs from {name}, to which the model's config ties it")

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        base, stored = self._base(reading)
        cuttings, tensors = [], dict[str, "Tensor"]()
        for number, local in enumerate(index_of(base).shard(0).locals):
            name, *aliases = [x for x in (local.name, *local.aliases) if x in stored] or [""]
            for alias in aliases:
                self._require_equal(stored, name, alias)
            for window, view in stored[name].views(name).items() if name else ():
                tensors[key := f"{name}[{len(tensors)}]"] = self.maps.tensor(view)
                held = Held(key, view.shape, view.dtype, ())
                cuttings.append(Cutting(held, number, window_runs(local.shape, window)))
        layout = traced_layout(base.model, [recut(base, 0, cuttings)], dict.fromkeys(ranks, 0))
        return layout, tensors

    def whole(self) -> "Mapping[str, Tensor]":
        return {name: self.maps.whole(x, name) for name, x in self.tensors.items()}

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        self.maps.forget()


def foreign(
    path: Path, files: Iterable[Path], tensors: Tensors, tree: Callable[[int], Tree], size: int = 1
) -> ChunkedReader:
    blank = ChunkedReader(None, None, frozenset(files), path, {}, tree, size)
    return blank.having(tensors).with_config(config_in(path))
