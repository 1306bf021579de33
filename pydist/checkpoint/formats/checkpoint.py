"""A Hugging Face checkpoint as data: the model that it holds, and how to divide one into files."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.geometry.partition import ceil_div, partition_balanced
from pydist.core.layouts.kinds.unsharded import Headers, whole_layout, worth_naming
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, recognise
from pydist.core.models.block_fp8 import SCALE
from pydist.core.models.decoder_config import head_kind
from pydist.core.models.families.builtin import BUILTIN
from pydist.core.models.family import Family
from pydist.core.models.quantized import quantized_names
from pydist.core.models.spec import ModelSpec, listed_model, model_without, stored_form, with_dtypes

_SMALL_FILE_BYTES = 64 << 20
_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel")


class Stored(NamedTuple):
    """A tensor in a safetensors file."""

    file: str
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)


def headers_in(stored: Mapping[str, Stored]) -> Headers:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in stored.items()}


def has_table(config: Mapping[str, object]) -> bool:
    return str(config.get("model_type")) in BUILTIN and head_kind(config) is not None


def usual_ties(config: Mapping[str, object], names: Collection[str]) -> dict[str, str]:
    """The tie that `tie_word_embeddings` means in a decoder with the usual names."""
    embeddings = [name for name in names if name.endswith(("embed_tokens.weight", "wte.weight"))]
    has_head = config.get("architectures") is None or head_kind(config) in _LANGUAGE_HEADS
    is_tied = config.get("tie_word_embeddings") is True and has_head and len(embeddings) == 1
    return {"lm_head.weight": embeddings[0]} if is_tied else {}


def _listed(
    config: Mapping[str, object] | None, stored: Headers, ties: Mapping[str, str]
) -> ModelSpec:
    """Two stored names stay apart, as in transformers, unless the config itself ties them."""
    tied, is_stated = {}, bool(config and config.get("tie_word_embeddings") is True)
    for alias, target in ties.items():
        if target not in stored:
            alias, target = target, alias
        if target in stored and (
            alias not in stored or (is_stated and stored[alias] == stored[target])
        ):
            tied[alias] = target
    model = listed_model(stored, tied)
    return model.model_copy(update={"config_json": json.dumps(config) if config else None})


def _with_head(config: Mapping[str, object], stored: Headers) -> Mapping[str, object]:
    """A config that names no class is a critic's if the files hold a critic's head."""
    if config.get("architectures") or not stored.get("score.weight", [()])[0]:
        return config
    kind = "ForTokenClassification" if "score.bias" in stored else "ForSequenceClassification"
    return {**config, "architectures": [kind], "num_labels": stored["score.weight"][0][0]}


def stored_model(
    config: Mapping[str, object] | None,
    stored: Headers,
    family: Family | None,
    ties: Mapping[str, str],
) -> tuple[ModelSpec, list[str]]:
    """The model that the files hold, and the stored names that are no part of it.

    `ties` are those of the model's class, and count only where there is no table.
    """
    if config and (family or has_table(config)):
        model = ModelSpec.from_hf_config(_with_head(config, stored), family=family)
    else:
        model = _listed(config, stored, ties)
    names = recognise(model, stored)
    if absent := absent_tensors(model, names):
        raise PydistError(f"the files lack {some(absent)}, which config.json calls for")
    whole = whole_layout(model, {name: stored[key] for name, key in names.items()}, [0])
    return whole.model, worth_naming(stored.keys() - names.values())


def saved_model(
    layout: Layout, dtype: str | None, omitted: Collection[str], wide: Collection[str]
) -> ModelSpec:
    """What a save writes: the layout's tensors, with `dtype` for floating ones but the `wide`."""
    index = index_of(layout)
    found = {
        name: dtypes.NAMES[code] for name, code in zip(index.names, index.dtypes, strict=False)
    }
    if dtype is not None:
        kept = {*wide, *(name + SCALE for name in quantized_names(layout.model))}
        found |= {n: dtype for n, its in found.items() if its in dtypes.CASTABLE and n not in kept}
    model = with_dtypes(stored_form(layout.model), found)
    return model_without(model, [n for name in omitted for n in index.catalog.spelled(name)])


def divide_into_files(
    model: ModelSpec, writers: int, max_file_bytes: int
) -> list[dict[str, Stored]]:
    """Files of near-equal size, a multiple of `writers` where there are tensors enough.

    Offsets count from the end of the header, and `file` is left empty.
    """
    tensors = {}
    for name, shape in model.shapes.items():
        tensors[name] = Stored("", 0, shape, model.dtype_of(name))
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
