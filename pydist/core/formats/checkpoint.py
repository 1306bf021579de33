"""A Hugging Face checkpoint as data: the model that it holds, and how to divide one into files."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.geometry.partition import ceil_div, partition_balanced
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.unsharded import whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, recognise
from pydist.core.models.config import plain_config
from pydist.core.models.decoder import Decoder, head_kind
from pydist.core.models.families.builtin import BUILTIN
from pydist.core.models.family import Family
from pydist.core.models.spec import ModelSpec

_SMALL_FILE_BYTES = 64 << 20
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
"""Buffers that older checkpoints hold and that no model reads back."""


class Stored(NamedTuple):
    """A tensor in a safetensors file."""

    file: str
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)


def stored_model(
    config: Mapping[str, object] | None, stored: Mapping[str, Stored], family: Family | None
) -> tuple[ModelSpec, list[str]]:
    """The model that the files hold, and the stored names that are no part of it."""
    values = None if config is None else plain_config(config)
    if values and (family or (str(values.get("model_type")) in BUILTIN and head_kind(values))):
        model = ModelSpec.from_hf_config(values, family=family)
    else:
        model = ModelSpec.from_shapes({name: tensor.shape for name, tensor in stored.items()})
        model = model.model_copy(update={"config_json": values and json.dumps(values)})
    names = recognise(model, stored)
    if absent := absent_tensors(model, names):
        raise PydistError(f"the files lack {some(absent)}, which config.json calls for")
    ours = {name: (stored[key].shape, stored[key].dtype) for name, key in names.items()}
    strays = [key for key in stored.keys() - names.values() if not key.endswith(_DERIVED)]
    return whole_layout(model, ours, [0]).model, sorted(strays)


def saved_config(layout: Layout) -> dict[str, object] | None:
    if layout.model.config_json is None:
        return None
    config: dict[str, object] = json.loads(layout.model.config_json)
    if isinstance(layout.model.structure, Decoder) or layout.dtype:
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        config |= dict.fromkeys(keys, index_of(layout).default_dtype)
    return config


def divide_into_files(layout: Layout, writers: int, max_file_bytes: int) -> list[dict[str, Stored]]:
    """Files of near-equal size, a multiple of `writers` where there are tensors enough.

    Offsets count from the end of the header, and `file` is left empty.
    """
    tensors = {}
    for (name, shape), code in zip(
        layout.model.shapes.items(), index_of(layout).dtypes, strict=False
    ):
        tensors[name] = Stored("", 0, shape, dtypes.NAMES[code])
        if tensors[name].dtype not in dtypes.IN_SAFETENSORS:
            raise PydistError(f"safetensors cannot hold {name}, which is {tensors[name].dtype}")
    names, sizes = list(tensors), [tensor.nbytes for tensor in tensors.values()]
    # Fresh memory costs more than a copy, so each writer should reuse its buffer a few times.
    max_file_bytes = min(max_file_bytes, max(sum(sizes) // (3 * writers), _SMALL_FILE_BYTES))
    # A tensor over the limit gets a file to itself, and must not raise the limit for the others.
    weights = [min(size, max_file_bytes) for size in sizes]
    count = max(ceil_div(sum(weights), max_file_bytes * writers), 1) * writers
    while True:
        bounds = partition_balanced(weights, max(min(count, len(names)), 1))
        spans = list(pairwise(bounds))
        if all(end - begin <= 1 or sum(sizes[begin:end]) <= max_file_bytes for begin, end in spans):
            return [_packed(names[begin:end], tensors) for begin, end in spans]
        count += ceil_div(count, 16 * writers) * writers


def _packed(names: Sequence[str], tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Larger elements come first, which aligns every tensor with no gaps between them."""
    placed, offset = {}, 0
    for name in sorted(names, key=lambda name: -dtypes.itemsize(tensors[name].dtype)):
        placed[name] = tensors[name]._replace(offset_bytes=offset)
        offset += placed[name].nbytes
    return placed


def data_bytes(file: Mapping[str, Stored]) -> int:
    return sum(tensor.nbytes for tensor in file.values())


def file_header(tensors: Mapping[str, Stored]) -> bytes:
    """What precedes the data in a safetensors file, padded with spaces as the format allows."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name, tensor in tensors.items():
        entries[name] = {
            "dtype": dtypes.IN_SAFETENSORS[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [tensor.offset_bytes, tensor.offset_bytes + tensor.nbytes],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 8)
    return len(text).to_bytes(8, "little") + text


def files_layout(layout: Layout, files: Mapping[int, Mapping[str, Stored]]) -> Layout:
    """Each rank holding the whole tensors of one file, in `layout`'s dtypes."""
    return LiveLayout(
        model=layout.model,
        ranks=tuple(files),
        dtype=layout.dtype,
        dtypes=layout.dtypes,
        tables=tuple(tuple((name, ()) for name in file) for file in files.values()),
        seats=tuple((table, ()) for table in range(len(files))),
    )
