"""A model whose tensors are stored in one form and held in another, as transformers does."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from pydist.core.errors import PydistError
from pydist.core.geometry.matrix import FrozenMatrix, Matrix
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.runs import Run, run_of
from pydist.core.models.listing import Listing

Members: TypeAlias = Sequence[tuple[int, Run]]
"""What a live tensor is made of: logical tensors or PADDING, each with a run into it."""


class Source(NamedTuple):
    """A part of a live tensor, by the name of the stored tensor that it comes from."""

    name: str | None
    """None for zeros."""
    shape: tuple[int, ...]
    run: Run

    @staticmethod
    def whole(name: str, shape: Sequence[int]) -> "Source":
        return Source(name, tuple(shape), run_of(0, 0, [(math.prod(shape), 1, 1)]))


def run_table(members: Sequence[Members]) -> FrozenMatrix:
    """The `runs` of a `Converted`, from each live tensor's members."""
    rows = [
        [tensor, live, run.src, run.dst, *(number for dim in run.dims for number in dim)]
        for live, each in enumerate(members)
        for tensor, run in each
    ]
    width = max(map(len, rows), default=0)
    return FrozenMatrix([row + [1, 0, 0] * ((width - len(row)) // 3) for row in rows])


class Converted(Listing):
    """The listing itself is the stored form."""

    live: Listing
    """The entries of `state_dict()`, aliases included."""
    runs: Matrix = Field(repr=False)
    """Rows of logical tensor, live tensor, an offset in each, and (size, step, step) per dim."""
    unsure: tuple[str, ...] = ()
    """Square tensors that are stored either way round, and that only a shape tells apart."""

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        if len(self.runs.rows) and self.runs.rows.shape[1] % 3 != 1:
            raise PydistError("each run needs four numbers, and three more for each dim")
        stored = [math.prod(shape) for name, shape in self.shapes.items() if name not in self.tied]
        live = list(map(math.prod, self.live.shapes.values()))
        for row, (tensor, target, *numbers) in enumerate(self.runs.rows.tolist()):
            known = tensor < len(stored) and 0 <= target < len(live)
            if known and numbers and min(numbers) >= 0 and 0 not in numbers[2::3]:
                run = _run(numbers)
                inside = tensor == PADDING or run.reversed.dst_end <= stored[tensor]
                if inside and run.dst_end <= live[target] and run.reversed.reads_once:
                    continue
            raise PydistError(f"run {row} lies outside its stored or its live tensor")
        return self

    @cached_property
    def members(self) -> Mapping[str, Members]:
        """By live name."""
        found: list[list[tuple[int, Run]]] = [[] for _ in self.live.shapes]
        for tensor, live, *numbers in self.runs.rows.tolist():
            found[live].append((tensor, _run(numbers)))
        return dict(zip(self.live.shapes, found, strict=True))


def _run(numbers: Sequence[int]) -> Run:
    return run_of(
        numbers[0], numbers[1], zip(numbers[2::3], numbers[3::3], numbers[4::3], strict=True)
    )
