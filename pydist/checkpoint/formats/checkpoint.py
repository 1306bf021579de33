"""A Hugging Face checkpoint as data: the model that it holds, and how to divide one into files."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from pydist.checkpoint.formats.stored import StoredTensor
from pydist.core import dtypes
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import ceil_div, partition_balanced
from pydist.core.layouts.kinds.unsharded import Headers, whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, entries_named, recognise
from pydist.core.memo import remembered
from pydist.core.models.block_fp8 import QUANTIZATION_KEY, SCALE_SUFFIX
from pydist.core.models.decoder import head_kind
from pydist.core.models.families.builtin import BUILTIN
from pydist.core.models.family import Family
from pydist.core.models.quantized import quantized_names
from pydist.core.models.spec import (
    ModelSpec,
    catalog_of,
    listed_model,
    live_form,
    model_without,
    stored_form,
    with_dtypes,
)

_SMALL_FILE_BYTES = 64 << 20
_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel")


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config that says nothing of quantisation."""
    return {key: value for key, value in config.items() if key != QUANTIZATION_KEY}


def has_table(config: Mapping[str, object]) -> bool:
    """Whether a built-in table describes a config's model, so that transformers is not needed."""
    return str(config.get("model_type")) in BUILTIN and head_kind(config) is not None


def usual_ties(config: Mapping[str, object], names: Collection[str]) -> dict[str, str]:
    """The tie that `tie_word_embeddings` means in a decoder with the usual names."""
    embeddings = [name for name in names if name.endswith(("embed_tokens.weight", "wte.weight"))]
    has_head = config.get("architectures") is None or head_kind(config) in _LANGUAGE_HEADS
    is_tied = config.get("tie_word_embeddings") is True and has_head and len(embeddings) == 1
    return {"lm_head.weight": embeddings[0]} if is_tied else {}


def _model_from_headers(
    config: Mapping[str, object] | None, stored: Headers, ties: Mapping[str, str]
) -> ModelSpec:
    """The model that is just the stored tensors, with those of its class's `ties` that hold.

    Two names that are both stored stay apart, as in transformers, unless the config ties them.
    """
    config_ties = bool(config and config.get("tie_word_embeddings") is True)
    tied = {}
    for alias, target in ties.items():
        if target not in stored:  # The files may hold the tensor under either name.
            alias, target = target, alias
        if target not in stored:
            continue
        if alias not in stored or (config_ties and stored[alias] == stored[target]):
            tied[alias] = target
    model = listed_model(stored, tied)
    return model.model_copy(update={"config_json": json.dumps(config) if config else None})


def _with_head(config: Mapping[str, object], stored: Headers) -> Mapping[str, object]:
    """The config, made a critic's if it names no class and the files hold a critic's head."""
    if config.get("architectures") or "score.weight" not in stored:
        return config
    head_shape, _ = stored["score.weight"]
    if not head_shape:
        return config
    kind = "ForTokenClassification" if "score.bias" in stored else "ForSequenceClassification"
    return {**config, "architectures": [kind], "num_labels": head_shape[0]}


def stored_model(
    config: Mapping[str, object] | None,
    stored: Headers,
    family: Family | None,
    ties: Mapping[str, str],
) -> ModelSpec:
    """The model that the files hold, in their dtypes. They may hold other tensors besides.

    `ties` are those of the model's class, and count only where there is no table.
    """
    if config and (family or has_table(config)):
        model = ModelSpec.from_hf_config(_with_head(config, stored), family=family)
    else:
        model = _model_from_headers(config, stored, ties)
    stored_names = recognise(model, stored)
    absent = absent_tensors(model, stored_names)
    if absent:
        raise PydistError(f"the files lack {abbreviate(absent)}, which config.json calls for")
    headers = {name: stored[stored_name] for name, stored_name in stored_names.items()}
    return whole_layout(model, headers, [0]).model


@remembered
def saved_model(
    layout: Layout, dtype: str | None, omitted: Collection[str], wide: Collection[str]
) -> ModelSpec:
    """The model that a save writes: the layout's tensors in their stored form, less the `omitted`.

    With a `dtype`, floating tensors are cast to it, except the `wide` ones and FP8 scales.
    """
    index = index_of(layout)
    codes = zip(index.names, index.dtypes.tolist(), strict=False)
    saved_dtypes = {name: dtypes.NAMES[code] for name, code in codes}
    if dtype is not None:
        uncast = {*wide, *(name + SCALE_SUFFIX for name in quantized_names(layout.model))}
        for name, own_dtype in saved_dtypes.items():
            if own_dtype in dtypes.CASTABLE and name not in uncast:
                saved_dtypes[name] = dtype
    model = with_dtypes(stored_form(layout.model), saved_dtypes)

    omitted_tensors: list[str] = []
    for name in omitted:
        omitted_tensors += index.catalog.spelled(name)
    return model_without(model, omitted_tensors)


def contradictions(claimed: ModelSpec, saved: ModelSpec) -> str:
    """In words, how the model that a config claims differs from the tensors saved beside it.

    The result is empty if they agree. Either may be in the stored form or the live one, so both
    forms are compared, and the nearer counts.
    """
    as_stored = _differences(stored_form(claimed), stored_form(saved))
    as_live = _differences(live_form(claimed), live_form(saved))
    nearest = min(as_stored, as_live, key=lambda found: sum(map(len, found.values())))
    phrases = [
        f"it {template.format(abbreviate(items))}" for template, items in nearest.items() if items
    ]
    return "; ".join(phrases)


def _differences(claimed: ModelSpec, saved: ModelSpec) -> dict[str, list[str]]:
    """The tensors in which two models differ, by the template of the phrase that says how."""
    catalog = catalog_of(claimed)
    saved_names = recognise(claimed, saved.shapes)
    holders: dict[int, list[str]] = {}  # For each claimed tensor, the saved ones that hold it.
    misshapen = []
    for name, spelling in entries_named(claimed, saved_names).items():
        saved_name = saved_names[name]
        for number in set(spelling.tensors):
            holders.setdefault(number, []).append(saved_name)
        saved_shape = saved.shapes[saved_name]
        if spelling.shape != saved_shape:
            misshapen.append(f"{saved_name} the shape {spelling.shape}, not {saved_shape}")

    absent = [name for number, name in enumerate(catalog.names) if number not in holders]
    unplaced = sorted(saved.shapes.keys() - saved_names.values())
    untied = [" to ".join(names) for names in holders.values() if len(names) > 1]
    return {
        "gives {}": misshapen,
        "calls for {}": absent,
        "has no place for {}": unplaced,
        "ties {}, which are apart": untied,
    }


def divide_into_files(
    model: ModelSpec, writers: int, max_file_bytes: int | None
) -> list[dict[str, StoredTensor]]:
    """Divide a model's tensors, in order, into files of near-equal size.

    The number of files is a multiple of `writers` where there are tensors enough. With no
    `max_file_bytes` there is one. In the result, offsets count from the end of the header, and
    `file` is left empty.
    """
    tensors = {}
    for name, shape in model.shapes.items():
        dtype = model.dtype_of(name)
        if dtype not in dtypes.IN_SAFETENSORS:
            raise PydistError(f"safetensors cannot hold {name}, which is {dtype}")
        tensors[name] = StoredTensor("", 0, shape, dtype)
    names = list(tensors)
    if max_file_bytes is None:
        return [_packed(names, tensors)]
    sizes = [tensor.nbytes for tensor in tensors.values()]

    # Fresh memory costs more than a copy, so each writer should reuse its buffer a few times.
    third_of_a_share = sum(sizes) // (3 * writers)
    limit = min(max_file_bytes, max(third_of_a_share, _SMALL_FILE_BYTES))
    # A tensor over the limit gets a file to itself, and must not raise the limit for the others.
    capped_sizes = [min(size, limit) for size in sizes]

    files_per_writer = max(ceil_div(sum(capped_sizes), limit * writers), 1)
    while True:
        file_count = max(min(files_per_writer * writers, len(names)), 1)
        spans = list(pairwise(partition_balanced(capped_sizes, file_count)))
        if all(end - begin <= 1 or sum(sizes[begin:end]) <= limit for begin, end in spans):
            return [_packed(names[begin:end], tensors) for begin, end in spans]
        # Tensors are not split, so some file is still too large. Try a sixteenth more files.
        files_per_writer += ceil_div(files_per_writer, 16)


def _packed(names: Sequence[str], tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Lay out one file's tensors. Wider dtypes come first, which aligns all without gaps."""
    placed = {}
    offset_bytes = 0
    for name in sorted(names, key=lambda name: -dtypes.itemsize(tensors[name].dtype)):
        placed[name] = tensors[name]._replace(offset_bytes=offset_bytes)
        offset_bytes += placed[name].nbytes
    return placed


def data_bytes(file: Mapping[str, StoredTensor]) -> int:
    """The size of a file's tensors, without its header."""
    return sum(tensor.nbytes for tensor in file.values())


def file_header(tensors: Mapping[str, StoredTensor]) -> bytes:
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
