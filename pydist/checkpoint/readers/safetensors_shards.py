"""Reads safetensors files as chunked tensors: whole ones, or the shards that DCP writes.

With `HuggingFaceStorageWriter(save_distributed=True)`, each rank writes its own shards to files of
its own. A header says where each shard begins, and nothing gives a tensor's whole shape. So only
the model's config can show that the last rank's files are lost.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from pydist.checkpoint.formats.file_names import CONFIG, distributed_shards
from pydist.checkpoint.formats.headers import LENGTH_BYTES, header_length, parse_header
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.readers.archives import ArchivedTensor, parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunks import ChunkedTensor, TensorChunk
from pydist.checkpoint.readers.trees import ChunkedTensors
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError
from pydist.core.geometry.views import row_major
from pydist.core.schema import json_object
from pydist.core.values import as_shape


def _archived(tensor: StoredTensor) -> ArchivedTensor:
    strides = tuple(row_major(tensor.shape))
    return ArchivedTensor(tensor.file, tensor.offset_bytes, tensor.shape, strides, tensor.dtype)


def as_chunked(stored: Mapping[str, StoredTensor]) -> ChunkedTensors:
    """Tensors that lie whole in safetensors files, each as one chunk."""
    return {name: ChunkedTensor.of(_archived(tensor)) for name, tensor in stored.items()}


def count_writers(names: Collection[str]) -> int:
    """The number of ranks that have written a folder's shards. Their numbers begin at 1."""
    return max((int(name.split("-")[1]) for name in distributed_shards(names)), default=1)


def _shards_in(file: StoredPath) -> dict[str, ChunkedTensor]:
    """Each of a file's shards, as the smallest whole tensor that it can be a part of."""
    with file.open() as opened:
        length = header_length(file, opened.read(0, LENGTH_BYTES), opened.nbytes)
        text = opened.read(LENGTH_BYTES, length)
        stored = parse_header(file, text, opened.nbytes)

    shards = {}
    with parsing(file):
        metadata = json_object(text, "its header")["__metadata__"]
        if not isinstance(metadata, dict) or "DCP_SHARDING_INFO" not in metadata:
            raise PydistError("it does not say where its shards lie")
        places = json_object(metadata["DCP_SHARDING_INFO"].encode(), "its list of shards")
        for name, tensor in stored.items():
            match places[name]:
                case {"saved_offsets": [*offsets]}:
                    begins = as_shape(offsets, f"the offsets of {name}")
                case _:
                    raise PydistError(f"it does not say where {name} lies")
            ends = [begin + size for begin, size in zip(begins, tensor.shape, strict=True)]
            window = tuple((span,) for span in zip(begins, ends, strict=True))
            chunk = TensorChunk.located(window, _archived(tensor))
            shards[name] = ChunkedTensor(as_shape(ends), tensor.dtype, [chunk])
    return shards


def read_distributed(files: Sequence[StoredPath], request: ReadRequest) -> ChunkedTensors:
    """The tensors of which the files hold shards."""
    folder = files[0].parent
    if request.model is None and not (folder / CONFIG).is_file():
        raise PydistError(
            f"{folder} has shards and no {CONFIG}, so nothing says whether they are all there; "
            "give the model, or --model"
        )
    shards_by_name: dict[str, list[ChunkedTensor]] = {}
    for shards in folder.storage.run_all([partial(_shards_in, file) for file in files]):
        for name, shard in shards.items():
            shards_by_name.setdefault(name, []).append(shard)

    tensors = {}
    with parsing(folder):
        for name, parts in shards_by_name.items():
            shape = as_shape(list(map(max, zip(*(part.shape for part in parts), strict=True))))
            tensors[name] = ChunkedTensor(shape, parts[0].dtype, [part.chunks[0] for part in parts])
    return tensors
