"""A small fingerprint of an adapter's base model, by which an engine tells that it has that base.

It is the sum of each row and each column of a few weights: the norms of one layer, and the matrices
beside one adapted weight. Quantised weights are left out. A trainer sends the sums on connecting,
and a `Publisher` stores them with the adapter. `serving/worker/adapter_base.py` checks them.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, explain
from pydist.core.layouts.layout import index_of
from pydist.core.models.adapter import ADAPTER_PREFIX, AdaptedWeight, AdapterSpec
from pydist.core.models.names import is_prediction_layer
from pydist.core.models.spec import catalog_of
from pydist.integrations.peft.adapter import LoraAdapter
from pydist.integrations.torch.dtensor import whole_shape
from pydist.serving.protocol.unused import block_of
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import entries_of
from pydist.weights.binding.modules import names_without_wrappers
from pydist.weights.sharded_model import ShardedModel

_FILE_NAME = "base_sums.json"
_CHUNK_NUMEL = 1 << 20


class WeightSums(NamedTuple):
    """The sums of one weight's values, each rounded to bfloat16. A vector counts as one row."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    rows: list[float]
    columns: list[float]


class StoredAdapter(LoraAdapter):
    """An adapter that has been read from a store. It has no base, but has that one's sums."""

    def __init__(
        self, tensors: Mapping[str, Tensor], spec: AdapterSpec, base_sums: Sequence[WeightSums]
    ) -> None:
        super().__init__(tensors, spec)
        self.base_sums = list(base_sums)


def sums_file(sums: Sequence[WeightSums]) -> dict[str, bytes]:
    """The file that goes beside a published adapter's tensors, by name."""
    return {_FILE_NAME: json.dumps(sums).encode()}


def sums_in(files: Mapping[str, bytes]) -> list[WeightSums]:
    """The sums among a published adapter's small files."""
    try:
        return TypeAdapter(list[WeightSums]).validate_json(files.get(_FILE_NAME, b"[]"))
    except ValidationError as error:
        raise PydistError(f"{_FILE_NAME} is damaged: {explain(error)}") from None


class _BoxSums(NamedTuple):
    """The same, for one rank's box of a weight."""

    name: str
    first_row: int
    first_column: int
    rows: list[float]
    columns: list[float]


def rounded_chunks(matrix: Tensor) -> Iterator[Tensor]:
    """A matrix by a few rows at a time, in a precision that both sides have, as float64."""
    chunk_rows = max(_CHUNK_NUMEL // matrix.shape[1], 1)
    for chunk in matrix.detach().split(chunk_rows):
        yield chunk.to(torch.bfloat16).double()


def _chosen(ndims: Mapping[str, int], weights: Sequence[AdaptedWeight]) -> list[str]:
    """Which of a base's weights are compared, given each one's number of dims."""
    names = (weight.weight for weight in weights)
    adapted = [name for name in names if block_of(name) and not is_prediction_layer(name)]
    if not adapted:
        return []
    block = block_of(adapted[-1]) + "."
    first_in_block = next(name for name in adapted if name.startswith(block))
    parent = first_in_block.rsplit(".", 2)[0] + "."
    return [
        name
        for name, ndim in ndims.items()
        if name.startswith(block) and ".experts." not in name
        if ndim == 1 or (ndim == 2 and name.startswith(parent))
    ]


def _sampled_weights(model: object, weights: Sequence[AdaptedWeight]) -> dict[str, Tensor]:
    """A peft model's weights that are compared, by the names that they have without the adapter."""
    if not isinstance(model, nn.Module):
        return {}
    entries = entries_of(model)
    candidates = {}
    for key, own_name in names_without_wrappers(model, entries).items():
        name = own_name.removeprefix(ADAPTER_PREFIX).replace(".base_layer", "")
        weight = entries[key]
        # Any other class may hold codes.
        is_plain = type(weight) in (Tensor, nn.Parameter, DTensor) and not weight.is_meta
        if is_plain and dtype_name(weight.dtype) in CASTABLE and ".lora_" not in name:
            candidates[name] = weight
    ndims = {name: len(whole_shape(weight)) for name, weight in candidates.items()}
    return {name: candidates[name] for name in _chosen(ndims, weights)}


def _box_sums(sample: ShardedModel, chosen: Sequence[str]) -> Iterator[_BoxSums]:
    """The sums of this rank's boxes of the sampled weights."""
    tensors = sample.bind().found
    names = index_of(sample.layout).names
    shard = sample.end.shard
    numbers = [catalog_of(sample.layout.model).ids[name] for name in chosen]
    pieces = shard.pieces[np.isin(shard.pieces.tensor, numbers)]
    pieces = pieces.widened(max(pieces.ndim, 2))
    for row, tensor in enumerate(pieces.tensor.tolist()):
        local = tensors[shard.locals[pieces.local[row]].name]
        from_offset = local.detach().reshape(-1)[pieces.offset[row] :]
        box = from_offset.as_strided(
            pieces.shape[row, -2:].tolist(), pieces.strides[row, -2:].tolist()
        )
        rows: list[float] = []
        columns = box.new_zeros(box.shape[1], dtype=torch.float64)
        for chunk in rounded_chunks(box):
            rows += chunk.sum(1).tolist()
            columns += chunk.sum(0)
        first_row, first_column = pieces.start[row, -2:].tolist()
        yield _BoxSums(names[tensor], first_row, first_column, rows, columns.tolist())


def sums_of_base(
    channel: Collective, sharded: ShardedModel, weights: Sequence[AdaptedWeight]
) -> list[WeightSums]:
    """Collective. The sums of a few weights of an adapter's base, or none if it has no base."""
    if sharded.base is not None:
        ndims = {name: len(shape) for name, shape in sharded.base.layout.model.shapes.items()}
        return _sums_of(channel, sharded.base, _chosen(ndims, weights))

    with channel.all_or_raise() as ballot:
        sampled = _sampled_weights(sharded.weights, weights)
        ballot.vote("has a base", bool(sampled))
        if isinstance(sharded.weights, StoredAdapter):
            ballot.vote("stored", sharded.weights.base_sums)
    if not any(ballot.values("has a base", bool)):
        return next(iter(ballot.values("stored", list[WeightSums])), [])
    sample = ShardedModel(channel, sampled or None)
    return _sums_of(channel, sample, list(sample.layout.model.shapes))


def _sums_of(channel: Collective, sample: ShardedModel, chosen: Sequence[str]) -> list[WeightSums]:
    with channel.all_or_raise() as ballot:
        ballot.vote("sums", list(_box_sums(sample, chosen)))

    spec = sample.layout.model
    sums = {}
    for name in chosen:
        shape = spec.shapes[name]
        height, width = (1, *shape)[-2:]
        sums[name] = WeightSums(name, shape, spec.dtype_of(name), [0.0] * height, [0.0] * width)
    # Replicas have the same box, which counts once.
    boxes = {box[:3]: box for rank in ballot.values("sums", list[_BoxSums]) for box in rank}
    for box in boxes.values():
        for row, value in enumerate(box.rows, box.first_row):
            sums[box.name].rows[row] += value
        for column, value in enumerate(box.columns, box.first_column):
            sums[box.name].columns[column] += value
    return list(sums.values())
