"""A model whose tensors are stored in one form and held in another.

transformers converts some tensors as it loads them. Mixtral's files have a matrix for each expert,
for example, and the module holds all the experts of a layer in one tensor. The *stored* tensors are
the logical ones, and each *live* tensor is made of strided copies out of them. Those copies are
found by tracing the conversion.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.strided_copy import StridedCopy, strided_copy
from pydist.core.models.listing import Listing
from pydist.core.values import FrozenMatrix, Matrix

LiveParts: TypeAlias = Sequence[tuple[int, StridedCopy]]
"""What a live tensor is made of: a stored tensor's number or PADDING, with the copy out of it."""


class StoredPart(NamedTuple):
    """A part of a live tensor, with its stored tensor given by name, before those are numbered."""

    name: str | None
    """None for zeros."""
    shape: tuple[int, ...]
    """The stored tensor's."""
    run: StridedCopy
    """The copy from the stored tensor into the live one."""

    @staticmethod
    def whole(name: str, shape: Sequence[int]) -> "StoredPart":
        """The only part of a live tensor that is stored as it is."""
        return StoredPart(name, tuple(shape), strided_copy(0, 0, [(math.prod(shape), 1, 1)]))


class Converted(Listing):
    """A listing of the stored tensors, which also knows the live ones."""

    live: Listing
    """The entries of `state_dict()`, aliases included."""
    runs: Matrix = Field(repr=False)
    """The copies, a row each. Make it with `copy_table`, and read it through `members`.

    The columns are the stored tensor's number or PADDING, the live tensor's number, an offset in
    each of the two, and then for each dim a size and a step in each of the two.
    """
    unsure: tuple[str, ...] = ()
    """Square tensors that may be stored either way round. transformers goes by shape to tell."""

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        width = self.runs.rows.shape[1]
        if len(self.runs.rows) and (width < 4 or width % 3 != 1):
            raise PydistError("each run needs four numbers, and three more for each dim")
        stored_numels = [
            math.prod(shape) for name, shape in self.shapes.items() if name not in self.tied
        ]
        live_numels = list(map(math.prod, self.live.shapes.values()))
        for index, row in enumerate(self.runs.rows.tolist()):
            if not _is_valid_row(row, stored_numels, live_numels):
                raise PydistError(f"run {index} lies outside its stored or its live tensor")
        return self

    @cached_property
    def members(self) -> Mapping[str, LiveParts]:
        """The parts of each live tensor, by its name."""
        parts: list[list[tuple[int, StridedCopy]]] = [[] for _ in self.live.shapes]
        for stored, live, *numbers in self.runs.rows.tolist():
            parts[live].append((stored, _copy_from(numbers)))
        return dict(zip(self.live.shapes, parts, strict=True))


def copy_table(live_tensors: Sequence[LiveParts]) -> FrozenMatrix:
    """The `runs` of a `Converted`, from the parts of each live tensor."""
    rows = []
    for live, parts in enumerate(live_tensors):
        for stored, copy in parts:
            row = [stored, live, copy.src, copy.dst]
            for dim in copy.dims:
                row += dim
            rows.append(row)

    # Fill the shorter rows with dims of size one.
    width = max(map(len, rows), default=0)
    for row in rows:
        missing_dims = (width - len(row)) // 3
        row += [1, 0, 0] * missing_dims
    return FrozenMatrix(rows)


def _copy_from(numbers: Sequence[int]) -> StridedCopy:
    """The copy in a row of `runs`, given the numbers after those of the two tensors."""
    dims = zip(numbers[2::3], numbers[3::3], numbers[4::3], strict=True)
    return strided_copy(numbers[0], numbers[1], dims)


def _is_valid_row(
    row: Sequence[int], stored_numels: Sequence[int], live_numels: Sequence[int]
) -> bool:
    """Whether a row of `runs` stays within both its tensors, and writes no element twice."""
    stored, live, stored_offset, live_offset, *dims = row
    if stored >= len(stored_numels) or not 0 <= live < len(live_numels):
        return False
    extents = _extents(tuple(dims))
    if extents is None or min(stored_offset, live_offset) < 0:
        return False
    stored_extent, live_extent = extents
    if stored != PADDING and stored_offset + stored_extent > stored_numels[stored]:
        return False
    return live_offset + live_extent <= live_numels[live]


@lru_cache(maxsize=256)
def _extents(dims: tuple[int, ...]) -> tuple[int, int] | None:
    """How far a row's dims reach in its two tensors, or None if they make no valid copy.

    All the experts of a mixture have the same dims.
    """
    if min(dims, default=0) < 0 or 0 in dims[::3]:
        return None
    copy = _copy_from((0, 0, *dims))
    backwards = copy.reversed
    return (backwards.dst_end, copy.dst_end) if backwards.reads_once else None
