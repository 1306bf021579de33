"""The pieces of a LoRA's factors, from those of the weights that they change.

A trainer that fuses several projections has one pair of factors for the fused weight. As peft
stores it, each projection has a pair of its own: the whole A, and its own rows of B. So the rows of
B lie as the weight's rows do, and the columns of A as its columns. One local A may be the source of
several logical ones.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.kinds.traced import Held, ShardMetadata
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.adapter import AdaptedWeight, adapted_linear
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.values import FrozenMatrix


class LocalFactor(NamedTuple):
    """The rows that a rank holds of a factor for its own weight."""

    tensor: Held
    """A matrix, or a stack of them."""
    first_row: int


class LocalLora(NamedTuple):
    """A pair of factors for one of a rank's local weights."""

    weight: str
    rows: Ints
    """For each row of B, the row of the local weight that it changes."""
    expert: int
    """Which matrix of a stack is meant."""
    a: LocalFactor
    b: LocalFactor
    rank: int
    scale: float


class _FactorBox(NamedTuple):
    """A box of a logical factor, which lies in a local factor as a block of its matrix."""

    logical: str
    start: tuple[int, int]
    shape: tuple[int, int]
    local: Held
    offset: int


class _WeightMap(NamedTuple):
    """Where the rows and the columns of a local weight lie in the logical weights."""

    row_tensors: Ints
    """Each row's logical weight by its number, or PADDING."""
    row_indices: Ints
    columns: dict[int, set[tuple[int, int, int]]]
    """For each logical weight, its ranges of columns: local start, logical start and width."""


class AdapterShard:
    """What one rank holds of an adapter.

    Attributes:
        weights: The logical weights that its factors change.
    """

    def __init__(self, base: Layout, rank: int, loras: Sequence[LocalLora]) -> None:
        self._base_model = base.model
        self._names = index_of(base).names
        self._boxes: list[_FactorBox] = []
        self.weights: list[AdaptedWeight] = []

        shard = index_of(base).shard(rank)
        numbers = {local.name: number for number, local in enumerate(shard.locals)}
        rows_by_local = dict(indices_by_key(shard.pieces.local))
        for lora in loras:
            number = numbers[lora.weight]
            pieces = shard.pieces[rows_by_local[number]]
            self._add(lora, self._map_of(pieces, shard.locals[number].shape))

    def _map_of(self, pieces: Pieces, local_shape: Sequence[int]) -> _WeightMap:
        height, width = local_shape
        found = _WeightMap(np.full(height, PADDING), np.zeros(height, np.int64), {})
        pieces = pieces[np.asarray(pieces.tensor != PADDING)]
        for tensor, offset, start, shape, strides in zip(
            pieces.tensor.tolist(),
            pieces.offset.tolist(),
            pieces.start[:, -2:].tolist(),
            pieces.shape[:, -2:].tolist(),
            pieces.strides[:, -2:].tolist(),
            strict=True,
        ):
            name = self._names[tensor]
            keeps_rows = shape[0] == 1 or strides[0] % width == 0
            keeps_columns = shape[1] == 1 or strides[1] == 1
            if len(self._base_model.shapes[name]) != 2 or not keeps_rows or not keeps_columns:
                raise PydistError(
                    f"{name} has an adapter, and is stored stacked or transposed, so its factors "
                    "cannot be sent as they are; use lora='merge'"
                )
            first_row, first_column = divmod(offset, width)
            steps = np.arange(shape[0])
            local_rows = first_row + steps * (strides[0] // width)
            found.row_tensors[local_rows] = tensor
            found.row_indices[local_rows] = start[0] + steps
            found.columns.setdefault(tensor, set()).add((first_column, start[1], shape[1]))
        return found

    def _add(self, lora: LocalLora, weight_map: _WeightMap) -> None:
        weights = {}
        for tensor in np.unique(weight_map.row_tensors[lora.rows]).tolist():
            if tensor != PADDING:
                weights[tensor] = adapted_linear(self._names[tensor], lora.rank, lora.scale)
        self.weights += weights.values()

        a, a_offset, a_rows, _ = _matrix_of(lora.a, lora.expert)
        for tensor, weight in weights.items():
            for local_column, column, width in sorted(weight_map.columns[tensor]):
                start = lora.a.first_row, column
                box = _FactorBox(weight.a, start, (a_rows, width), a, a_offset + local_column)
                self._boxes.append(box)

        b, b_offset, b_rows, b_columns = _matrix_of(lora.b, lora.expert)
        held_rows = lora.rows[lora.b.first_row : lora.b.first_row + b_rows]
        tensors = weight_map.row_tensors[held_rows]
        indices = weight_map.row_indices[held_rows]
        for begin, end in _runs(tensors, indices):
            if tensors[begin] != PADDING:
                name = weights[tensors[begin]].b
                start = int(indices[begin]), 0
                offset = b_offset + begin * b_columns
                self._boxes.append(_FactorBox(name, start, (end - begin, b_columns), b, offset))

    def metadata(self, model: ModelSpec) -> ShardMetadata:
        """The shard, in a layout of `model`, which has the factors of all ranks."""
        ids = catalog_of(model).ids
        numbers: dict[Held, int] = {}
        rows = []
        for box in self._boxes:
            local = numbers.setdefault(box.local, len(numbers))
            strides = box.local.shape[-1], 1
            rows.append((ids[box.logical], local, box.offset, *box.start, *box.shape, *strides))
        pieces = Pieces.join([np.array(rows, np.int64).reshape(-1, 9)], ndim=2)
        return ShardMetadata(tensors=tuple(numbers), pieces=FrozenMatrix(pieces.rows))


def _matrix_of(factor: LocalFactor, expert: int) -> tuple[Held, int, int, int]:
    """A factor's local tensor, and the offset, rows and columns of an expert's matrix in it."""
    *stack, rows, columns = factor.tensor.shape
    return factor.tensor, expert * rows * columns if stack else 0, rows, columns


def _runs(tensors: Ints, indices: Ints) -> Iterator[tuple[int, int]]:
    """The ranges of rows that are consecutive rows of one logical weight."""
    is_break = (np.diff(tensors) != 0) | (np.diff(indices) != 1)
    bounds = [0, *(np.flatnonzero(is_break) + 1).tolist(), len(tensors)]
    return pairwise(bounds)


def model_of_factors(base: ModelSpec, weights: Sequence[AdaptedWeight], dtype: str) -> ModelSpec:
    """The logical tensors of an adapter for linear layers."""
    shapes = {}
    for weight in weights:
        outputs, inputs = base.shapes[weight.weight]
        shapes[weight.a] = (weight.rank, inputs)
        shapes[weight.b] = (outputs, weight.rank)
    return ModelSpec.from_shapes(shapes, dtype=dtype)
