"""Windows of a converted model's live tensors, as pieces of its logical ones.

Layers repeat, so a window is cut once for all the live tensors that are made alike.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Generic

import numpy as np

from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.runs import Run, chain, piece_rows, window_runs
from pydist.core.geometry.views import Ints
from pydist.core.geometry.windows import Window, window_shape
from pydist.core.layouts.fusion import Cutter, Rule
from pydist.core.layouts.groups import Local, RankGroup
from pydist.core.models.converted import Converted
from pydist.core.models.spec import ModelSpec, catalog_of


class _Recipe(Generic[Rule]):
    """A shape, a rule for cutting it, and runs from numbered members."""

    def __init__(
        self, shape: tuple[int, ...], rule: Rule, runs: Sequence[tuple[tuple[int, ...] | None, Run]]
    ) -> None:
        self.shape, self.rule, self.runs = shape, rule, runs
        self.spans = np.array([(run.dst, run.dst_end) for _, run in runs], np.int64).reshape(-1, 2)
        self.users: list[list[int]] = []
        """For each local tensor made this way: its number, and the logical tensor of each run."""

    def pieces(self, window: Window, ndim: int) -> Iterable[Ints]:
        users = np.array(self.users, np.int64)
        for onward in window_runs(self.shape, window):
            near = (self.spans[:, 0] < onward.reversed.dst_end) & (onward.src < self.spans[:, 1])
            for member in np.flatnonzero(near).tolist():
                whole, run = self.runs[member]
                for part in chain(run, onward):
                    rows = piece_rows(PADDING if whole is None else 0, 0, part, whole or (), ndim)
                    block = np.tile(rows, (len(users), 1))
                    block[:, :2] = np.repeat(users[:, [1 + member, 0]], len(rows), axis=0)
                    yield block


class LiveTensors(Generic[Rule]):
    """What `StageTensors` is for a family's table."""

    def __init__(self, model: ModelSpec, entries: Iterable[tuple[str, Rule]]) -> None:
        """An entry that repeats an earlier one's members and rule becomes its alias."""
        converted = model.structure
        assert isinstance(converted, Converted)
        self._ndim, wholes = catalog_of(model).ndim, [*model.shapes.values(), None]
        self._recipes: dict[object, _Recipe[Rule]] = {}
        self._entries: dict[object, tuple[_Recipe[Rule], int, list[str]]] = {}
        for name, rule in entries:
            members, shape = converted.members[name], converted.live.shapes[name]
            runs, tensors = tuple((wholes[t], run) for t, run in members), [t for t, _ in members]
            if (key := (shape, rule, runs)) not in self._recipes:
                self._recipes[key] = _Recipe(shape, rule, runs)
            recipe, main = self._recipes[key], max(tensors, default=PADDING)
            if (same := (recipe, *tensors, main == PADDING and name)) not in self._entries:
                recipe.users.append([len(self._entries), *tensors])
            self._entries.setdefault(same, (recipe, main, []))[2].append(name)
        self.rules = [recipe.rule for recipe, _, _ in self._entries.values()]

    def group(self, members: Sequence[int], cutter: Cutter[Rule]) -> RankGroup:
        return RankGroup(members, partial(self._pieces, cutter), partial(self._locals, cutter))

    def _pieces(self, cutter: Cutter[Rule]) -> Pieces:
        recipes = self._recipes.values()
        blocks = [b for r in recipes for b in r.pieces(cutter(r.rule, r.shape), self._ndim)]
        return Pieces.join(blocks, self._ndim)

    def _locals(self, cutter: Cutter[Rule]) -> list[Local]:
        windows = {recipe: cutter(recipe.rule, recipe.shape) for recipe in self._recipes.values()}
        return [
            Local(name, window_shape(windows[recipe]), tensor, windows[recipe], tuple(aliases))
            for recipe, tensor, (name, *aliases) in self._entries.values()
        ]
