"""The reader for another library's checkpoint: a tree of chunked tensors and plain values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.readers.archives import ArchivedTensor
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.huggingface import read_json, small_files_in, without_file_name
from pydist.checkpoint.readers.nearby import config_folder
from pydist.checkpoint.readers.trees import ChunkedTensors, StateTree, module_in
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.dtypes import usual_dtype
from pydist.core.errors import PydistError
from pydist.core.geometry.strided_copy import window_copies
from pydist.core.geometry.windows import Window, window_shape
from pydist.core.layouts.kinds.traced import Held, SubTensor, recut, traced_layout
from pydist.core.layouts.kinds.unsharded import Headers, Reading, whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.config import with_dtype

if TYPE_CHECKING:
    from torch import Tensor


def config_in(path: StoredPath) -> dict[str, object] | None:
    """The config.json that a trainer has saved with the checkpoint at `path`, if any."""
    folder = config_folder(path)
    if folder is None:
        return None
    return without_file_name(read_json(folder / CONFIG))


@dataclass(frozen=True, eq=False)
class ChunkedReader(CheckpointReader):
    """Reads tensors that are stored in chunks, without putting them together.

    It reads one set of tensors at a time, which at first is the model's. `entry` and `having` give
    readers for the checkpoint's other sets.
    """

    path: StoredPath
    """The checkpoint's folder."""
    tensors: ChunkedTensors
    """The tensors to read, by their names in a `state_dict()`."""
    tree: Callable[[int], StateTree] = field(repr=False)
    """Gives all that was saved, as the rank with that number had it."""
    size: int = 1
    """The number of ranks that saved the checkpoint."""
    is_flattened: bool = field(default=False, kw_only=True)
    """Whether the tree was saved leaf by leaf, as DCP saves, which loses what is empty."""
    is_by_rank: bool = field(default=False, kw_only=True)
    """Whether each rank saved a tree of its own, in which any value may differ from the others'."""

    def required_headers(self, path: object) -> Headers:
        if self.headers:
            return self.headers
        # No module was found to be the model. Asking for it by name raises the reason.
        return self.entry("model").headers or {}

    def entry(self, name: str) -> Self:
        _, tensors = module_in(self.tree(0), name, self.path)
        return self.having(tensors).with_config(self.config)

    def headers_of(self, tensors: ChunkedTensors) -> Headers:
        """The headers that a reader of these tensors has."""
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    def having(self, tensors: ChunkedTensors) -> Self:
        """A reader of the same files, for other tensors of the same kind."""
        return replace(self, tensors=tensors, headers=self.headers_of(tensors))

    def renamed(self, tensors: ChunkedTensors) -> Self:
        """A reader of these same tensors, by other names or in other forms."""
        return self if tensors is self.tensors else self.having(tensors)

    def with_config(self, config: Mapping[str, object] | None) -> Self:
        """The reader with a config, which is made to state the dtype of the tensors.

        A trainer's config may still have the dtype that the run began with.
        """
        dtype = usual_dtype((self.headers or {}).values())
        return replace(self, config=with_dtype(dict(config), dtype) if config else None)

    def aux_files(self) -> Mapping[str, bytes]:
        folder = config_folder(self.path)
        return {} if folder is None else small_files_in(folder)

    def _unchunked(self, reading: Reading) -> tuple[Layout, ChunkedTensors]:
        """The layout that the tensors would form if rank 0 held them whole, and those tensors.

        The tensors are by their local names in that layout.
        """
        tensors = {name: self.tensors[stored_name] for name, stored_name in reading.names.items()}
        return whole_layout(reading.model, self.headers_of(tensors), [0]), tensors

    def source(self, reading: Reading, ranks: Iterable[int]) -> "tuple[Layout, dict[str, Tensor]]":
        """Cut the unchunked layout so that each chunk is a local tensor of its own."""
        unchunked, stored = self._unchunked(reading)
        locals_ = index_of(unchunked).shard(0).locals
        names = {}
        for number, local in enumerate(locals_):
            stored_names = [name for name in (local.name, *local.aliases) if name in stored]
            if stored_names:
                names[number], *aliases = stored_names
                for alias in aliases:
                    self.require_equal(stored, names[number], alias)

        # In a bucket it takes requests to find a chunk, so many tensors are looked for at once.
        searches = [partial(stored[name].views, name) for name in names.values()]
        found = self.path.storage.run_all(searches)
        cuttings = []
        chunks: dict[str, Tensor] = {}
        for (number, name), views in zip(names.items(), found, strict=True):
            for window, chunk in self.chunks_of(stored[name], views):
                chunk_name = f"{name}[{len(chunks)}]"
                chunks[chunk_name] = chunk
                held = Held(chunk_name, window_shape(window), stored[name].dtype, ())
                copies = window_copies(locals_[number].shape, window)
                cuttings.append(SubTensor(held, number, copies))
        holding = recut(unchunked, 0, cuttings)
        return traced_layout(unchunked.model, [holding], dict.fromkeys(ranks, 0)), chunks

    def chunks_of(
        self, stored: ChunkedTensor, views: Mapping[Window, ArchivedTensor]
    ) -> "Iterator[tuple[Window, Tensor]]":
        """The tensors from which the windows of a stored tensor are copied, given its `views`."""
        for window, view in views.items():
            yield window, self.maps.view(view)

    def require_equal(self, tensors: ChunkedTensors, name: str, alias: str) -> None:
        """Refuse two stored tensors that differ, though the model ties them."""
        views = tensors[name].views(name)
        alias_views = tensors[alias].views(alias)
        if _forms(views) == _forms(alias_views):
            # The chunks lie alike, so their bytes can be compared with no copy.
            is_equal = all(
                self.maps.have_same_bytes(view, alias_views[window])
                for window, view in views.items()
            )
        else:
            whole = self.maps.whole(tensors[name], name)
            is_equal = whole.equal(self.maps.whole(tensors[alias], alias))
        if not is_equal:
            raise PydistError(f"{alias} differs from {name}, to which the model's config ties it")

    def whole(self) -> "Mapping[str, Tensor]":
        return {name: self.maps.whole(tensor, name) for name, tensor in self.tensors.items()}

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        self.maps.forget()


def _forms(views: Mapping[Window, ArchivedTensor]) -> dict[Window, object]:
    """All that describes each chunk, apart from where it lies."""
    return {window: (view.shape, view.strides, view.dtype) for window, view in views.items()}


def chunked_reader(
    path: StoredPath,
    files: Iterable[StoredPath],
    tensors: ChunkedTensors,
    tree: Callable[[int], StateTree],
    size: int = 1,
) -> ChunkedReader:
    """A reader for a model's `tensors`, with any config that was saved beside them.

    `files` are all that it reads, and `size` is the number of ranks that saved them. `tree` gives
    all that a rank saved, which for a model alone is `{"model": tensors}`.
    """
    empty = ChunkedReader(
        config=None,
        headers=None,
        files=frozenset(files),
        path=path,
        tensors={},
        tree=tree,
        size=size,
    )
    return empty.having(tensors).with_config(config_in(path))
