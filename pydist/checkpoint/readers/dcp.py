"""Reads the folders of torch.distributed.checkpoint: `.metadata`, and the chunks that it lists."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydist.checkpoint.formats.pickles import Inert, unpickle
from pydist.checkpoint.readers import archives
from pydist.checkpoint.readers.archives import View, parsing
from pydist.checkpoint.readers.chunks import Chunk, Chunked
from pydist.checkpoint.readers.folder import file_names, inside
from pydist.checkpoint.readers.foreign import ChunkedReader, foreign
from pydist.checkpoint.readers.trees import Later, Tensors, Tree, module_in
from pydist.checkpoint.storage.local import reading
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.models.spec import ModelSpec
from pydist.core.values import as_int, as_shape

METADATA = ".metadata"


def _sizes(size: Inert | None) -> tuple[int, ...] | None:
    return None if size is None else as_shape(size.arguments[0])


def _view(file: Path, span: tuple[int, int]) -> View:
    if not isinstance(view := archives.load(file, span), View):
        raise PydistError(f"{file} has no tensor at byte {span[0]}")
    return view


class Container:
    """What a folder holds, by flat keys."""

    def __init__(self, folder: Path) -> None:
        with parsing(path := folder / METADATA):
            metadata, places = unpickle(path.read_bytes()), {}
            for index, stored in metadata["storage_data"].items():
                if stored["transform_descriptors"]:
                    raise PydistError("its chunks are compressed or encrypted")
                span = as_int(stored["offset"]), as_int(stored["length"])
                file = inside(folder, stored["relative_path"], path)
                places[index["fqn"], _sizes(index["offset"])] = file, span
            self.files = {path, *(file for file, _ in places.values())}
            self.items: dict[str, Chunked | Later] = {}
            for key, item in metadata["state_dict_metadata"].items():
                if item.kind == "BytesStorageMetadata":
                    read = partial(archives.load, *places[key, None], lambda x, _: Chunked.of(x))
                    self.items[str(key)] = Later(read)
                    continue
                chunks = []
                for chunk in item["chunks"]:
                    start, shape = _sizes(chunk["offsets"]) or (), _sizes(chunk["sizes"]) or ()
                    window = tuple(((at, at + n),) for at, n in zip(start, shape, strict=True))
                    if all(shape):
                        chunks.append(Chunk(window, partial(_view, *places[key, start])))
                dtype = dtype_name(item["properties"].state[0].kind)
                self.items[str(key)] = Chunked(_sizes(item["size"]) or (), dtype, chunks)
            self.tree: Tree = {}
            paths = metadata["planner_data"] or {}
            for key, item in self.items.items():
                *outer, last = paths.get(key) or [key]
                node = self.tree
                for step in outer:
                    node = node.setdefault(step, {})
                node[last] = item


def _with_lists(node: Any) -> Any:
    """DCP makes text of a mapping's keys, so numbers are places in a list."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[at]) for at in range(len(node))]
    return {key: _with_lists(item) for key, item in node.items()}


def _writers(folder: Path, container: Container) -> int:
    """The number of ranks that saved the folder, each of which has files with its number."""
    ranks = [0]
    for name in file_names(folder):
        match = re.fullmatch(r"__(\d{1,7})_\d+\.distcp", name)
        if match is None:
            continue
        # A rank with nothing to write leaves an empty file. Any other unlisted file is stale.
        with reading(file := folder / name):
            if file in container.files or file.stat().st_size == 0:
                ranks.append(int(match[1]))
    return max(ranks) + 1


def read_dcp(path: Path, model: ModelSpec | None) -> ChunkedReader | None:
    if not (path / METADATA).is_file():
        return None
    tree = _with_lists((container := Container(path)).tree)
    tensors: Tensors = {}
    with suppress(PydistError):  # Its modules can still be asked for by name.
        _, tensors = module_in(tree, "model", path)
    contents = foreign(path, container.files, tensors, lambda rank: tree, _writers(path, container))
    return replace(contents, is_flattened=True)
