"""Tells whether an engine has the base model that an adapter was trained on.

An adapter on another base gives wrong answers, and nothing shows it: the instruct model has the
same config as the pretrained one, and so has a base that something was merged into.

The trainer adds up each row and each column of a few of its weights: the norms of one layer, and
the matrices beside one adapted weight. A worker traces where its loader puts those, and so knows
what each of its own weights must add up to. A sum does not depend on the order of its terms, so it
holds for a weight that a kernel has rearranged. Quantised weights are left out, on either side.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.layouts.layout import index_of
from pydist.core.models.adapter import ADAPTER_PREFIX, AdaptedWeight
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.serving.protocol.unused import block_of
from pydist.serving.worker.coverage import partly_filled
from pydist.serving.worker.module import ModuleReceiver
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import entries_of
from pydist.weights.binding.modules import names_without_wrappers
from pydist.weights.sharded_model import ShardedModel

BASE = "base"
"""The name by which `allow_different` accepts another base model."""

_CHUNK_NUMEL = 1 << 20
_TOLERANCE = 2.0**-20
"""How far two sums may differ, as a share of the root of the sum of their terms' squares."""
_TOLERANCE_FOR_FLOAT16 = 2.0**-6
"""A value may round to another bfloat16 if it has been a float16 on only one side."""
_WATCHED_WEIGHTS = 8
_WATCHED_NUMEL = 64


class WeightSums(NamedTuple):
    """The sums of one weight's values, each rounded to bfloat16. A vector counts as one row."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    rows: list[float]
    columns: list[float]


class _BoxSums(NamedTuple):
    """The same, for one rank's box of a weight."""

    name: str
    first_row: int
    first_column: int
    rows: list[float]
    columns: list[float]


def _rounded_chunks(matrix: Tensor) -> Iterator[Tensor]:
    """A matrix by a few rows at a time, in a precision that both sides have, as float64."""
    chunk_rows = max(_CHUNK_NUMEL // matrix.shape[1], 1)
    for chunk in matrix.detach().split(chunk_rows):
        yield chunk.to(torch.bfloat16).double()


# On the trainer


def _sampled_weights(model: object, weights: Sequence[AdaptedWeight]) -> dict[str, Tensor]:
    """The base's weights that are compared, by the names that they have without the adapter."""
    adapted = [weight.weight for weight in weights if block_of(weight.weight)]
    if not isinstance(model, nn.Module) or not adapted:
        return {}
    block = block_of(adapted[-1]) + "."
    first_in_block = next(name for name in adapted if name.startswith(block))
    parent = first_in_block.rsplit(".", 2)[0] + "."

    entries = entries_of(model)
    sampled = {}
    for key, own_name in names_without_wrappers(model, entries).items():
        name = own_name.removeprefix(ADAPTER_PREFIX).replace(".base_layer", "")
        weight = entries[key]
        if not name.startswith(block) or ".lora_" in name or ".experts." in name:
            continue
        # Any other class may hold codes.
        is_plain = type(weight) in (Tensor, nn.Parameter, DTensor) and not weight.is_meta
        if not is_plain or dtype_name(weight.dtype) not in CASTABLE or not weight.numel():
            continue
        if weight.ndim == 1 or (weight.ndim == 2 and name.startswith(parent)):
            sampled[name] = weight
    return sampled


def _box_sums(sample: ShardedModel) -> Iterator[_BoxSums]:
    """The sums of this rank's boxes of the sampled weights."""
    tensors = sample.bind().found
    names = index_of(sample.layout).names
    shard = sample.end.shard
    pieces = shard.pieces[shard.pieces.tensor != PADDING].widened(2)
    for row, tensor in enumerate(pieces.tensor.tolist()):
        local = tensors[shard.locals[pieces.local[row]].name]
        from_offset = local.detach().reshape(-1)[pieces.offset[row] :]
        box = from_offset.as_strided(pieces.shape[row].tolist(), pieces.strides[row].tolist())
        rows: list[float] = []
        columns = box.new_zeros(box.shape[1], dtype=torch.float64)
        for chunk in _rounded_chunks(box):
            rows += chunk.sum(1).tolist()
            columns += chunk.sum(0)
        first_row, first_column = pieces.start[row].tolist()
        yield _BoxSums(names[tensor], first_row, first_column, rows, columns.tolist())


def sums_of_base(
    channel: Collective, model: object, weights: Sequence[AdaptedWeight]
) -> list[WeightSums]:
    """Collective. The sums of a few of the base's weights, or none if `model` has no base."""
    with channel.all_or_raise() as ballot:
        sampled = _sampled_weights(model, weights)
        ballot.vote("has a base", bool(sampled))
    if not any(ballot.values("has a base", bool)):
        return []
    sample = ShardedModel(channel, sampled or None)
    with channel.all_or_raise() as ballot:
        ballot.vote("sums", list(_box_sums(sample)) if sampled else [])

    spec = sample.layout.model
    sums = {}
    for name, shape in spec.shapes.items():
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


# On a worker


def _trace_sample(
    base: ModuleReceiver, sums: Mapping[str, WeightSums]
) -> tuple[ModelSpec, ShardMetadata] | None:
    """Where the loader puts the sampled weights, or else only the vectors among them."""
    known = base.checkpoint.shapes if base.checkpoint else {}
    shapes = {
        name: weight.shape for name, weight in sums.items() if known.get(name) == weight.shape
    }
    vectors = {name: shape for name, shape in shapes.items() if len(shape) == 1}
    for chosen in filter(None, (shapes, vectors)):
        model = ModelSpec.from_shapes(chosen, dtypes={name: sums[name].dtype for name in chosen})
        with suppress(PydistError):
            return model, base.trace(model, model)
    return None


def _expected_sum(pieces: Pieces, names: list[str], sums: Mapping[str, WeightSums]) -> float | None:
    """What some pieces add up to, if each is made of whole rows or of whole columns."""
    total = 0.0
    boxes = zip(pieces.tensor.tolist(), pieces.start.tolist(), pieces.shape.tolist(), strict=True)
    for tensor, (row, column), (height, width) in boxes:
        weight = sums[names[tensor]]
        if width == len(weight.columns):
            total += sum(weight.rows[row : row + height])
        elif height == len(weight.rows):
            total += sum(weight.columns[column : column + width])
        else:
            return None
    return total


def _adds_up_to(weight: Tensor, expected: float, tolerance: float) -> bool:
    total = squares = 0.0
    for chunk in _rounded_chunks(weight.reshape(-1, weight.shape[-1])):
        total += float(chunk.sum())
        squares += float(chunk.square().sum())
    return bool(abs(total - expected) <= tolerance * squares**0.5)


def require_same_base(base: ModuleReceiver, module: nn.Module, sample: list[WeightSums]) -> None:
    """Refuse a trainer whose sums are not those of this worker's `module`."""
    sums = {weight.name: weight for weight in sample}
    traced = _trace_sample(base, sums)
    if traced is None:
        return
    model, holding = traced
    catalog = catalog_of(model)
    names = list(catalog.names)
    all_pieces = Pieces(holding.pieces.of_width(3 + 3 * catalog.ndim)).widened(2)
    live_weights = dict(module.named_parameters(remove_duplicate=False))
    unfilled = partly_filled(holding)

    for number, held in enumerate(holding.tensors):
        live = live_weights.get(held.name)
        if live is None or held.name in unfilled or dtype_name(live.dtype) not in CASTABLE:
            continue
        pieces = all_pieces[(all_pieces.local == number) & (all_pieces.tensor != PADDING)]
        expected = _expected_sum(pieces, names, sums)
        if expected is None or pieces.shape.prod(1).sum() != live.numel() or not len(pieces):
            continue
        source = sums[names[pieces.tensor[0]]]
        has_float16 = "float16" in (source.dtype, dtype_name(live.dtype))
        if not _adds_up_to(live, expected, _TOLERANCE_FOR_FLOAT16 if has_float16 else _TOLERANCE):
            raise PydistError(
                f"its base model is not the trainer's: {source.name} has other values there. "
                "Start it on the checkpoint that the trainer has loaded, or use lora='merge', "
                f"which sends the base too. If that is meant, pass allow_different=['{BASE}']"
            )


class BaseWatch:
    """Notices, by a few of its values, that a worker's base model has been replaced or lost."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        names = [
            name
            for name, weight in module.named_parameters()
            if dtype_name(weight.dtype) in CASTABLE and weight.numel() and weight.is_contiguous()
        ]
        self._names = names[:: max(len(names) // _WATCHED_WEIGHTS, 1)]
        self._values = self._read()

    def _read(self) -> Tensor:
        weights = [self._module.get_parameter(name).detach() for name in self._names]
        heads = [weight.flatten()[:_WATCHED_NUMEL].to("cpu", torch.float32) for weight in weights]
        return torch.cat([torch.empty(0, device="cpu"), *heads])

    def require_present(self) -> None:
        """Refuse a base that a sleep has discarded."""
        if self._names and (self._values.isnan().all() or not self._values.any()):
            raise PydistError(
                "its base model is lost, as after a sleep that discards the weights. Load the base "
                "again, or let the engine keep it while it sleeps (level 1 in vLLM)"
            )

    def has_changed(self) -> bool:
        return not torch.allclose(self._read(), self._values, rtol=0, atol=0, equal_nan=True)
