"""Every built-in layout in one form: fuse logical tensors, then keep a window of the result.

Fusing is a transpose, a concatenation along dim 0 and a stack over experts, each optional.
Layers repeat, so a window is worked out once per distinct form and then applied as an array.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.placement import Cut, placed_window
from pydist.core.geometry.runs import Run, chain, piece_rows, window_runs
from pydist.core.geometry.stack import Stack
from pydist.core.geometry.views import Ints, row_major, widen
from pydist.core.geometry.windows import Ranges, Window, placed, tidy, window_shape
from pydist.core.layouts.groups import Chunk, Local, RankGroup
from pydist.core.models.catalog import Logical
from pydist.core.models.converted import Converted
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.values import as_shape

Rule = TypeVar("Rule", bound=Hashable)
Cutter: TypeAlias = Callable[[Rule, tuple[int, ...]], Window]
"""Gives one rank's window for a rule and a fused shape."""


class Form(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that are concatenated, after any transpose."""
    experts: int
    """The size of the leading dim, or 0 where there is none."""
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.shapes[0]
        joined = (sum(shape[0] for shape in self.shapes), *first[1:]) if first else ()
        return (self.experts, *joined) if self.experts else joined


class Fused(NamedTuple):
    name: str
    tensors: tuple[int, ...]
    """Logical tensors, expert by expert."""
    form: Form


def fuse(
    model: ModelSpec,
    name: str,
    members: Sequence[Logical],
    *,
    stack: bool = False,
    transpose: bool = False,
) -> Fused:
    """Join `members`. With `transpose`, those stored as (in, out) become (out, in)."""
    ordered = sorted(members, key=lambda t: (t.expert or 0, _ORDER.get(t.role or "", 0)))
    experts = (ordered[-1].expert or 0) + 1 if stack else 0
    transposed = transpose and ordered[0].transposed
    one = ordered[: len(ordered) // (experts or 1)]
    shapes = tuple(t.shape[::-1] if transposed else t.shape for t in one)
    ids = catalog_of(model).ids
    return Fused(name, tuple(ids[t.name] for t in ordered), Form(shapes, experts, transposed))


_ORDER = {"k": 1, "v": 2, "up": 1, "expert_up": 1, "shared_up": 1, "kv_down": 1}


def _sections(ranges: Ranges, bounds: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """Cut ranges at the bounds: section or PADDING, start in it, size, and place once joined."""
    for low, high, at in placed(ranges):
        for section, (begin, end) in enumerate(pairwise([*bounds, high])):
            if (first := max(low, begin)) < (last := min(high, end)):
                number = PADDING if section == len(bounds) - 1 else section
                yield number, first - begin, last - first, at + first - low


def _boxes(form: Form, window: Window, ndim: int) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """One expert's pieces: member or PADDING, offset, and start, shape and strides in one row.

    What lies past the end of a dim is padding.
    """
    window = window or (((0, 1),),)
    strides = row_major(window_shape(window))
    rows = [0, *accumulate(shape[0] if shape else 1 for shape in form.shapes)]
    bounds = [rows, *([0, size] for size in form.shapes[0][1:])]
    flip = slice(None, None, -1 if form.transposed else 1)
    for parts in product(*map(_sections, window, bounds)):
        members, lows, sizes, places = zip(*parts, strict=True)
        offset = sum(at * stride for at, stride in zip(places, strides, strict=True))
        start, shape = widen(lows[flip], ndim, 0), widen(sizes[flip], ndim, 1)
        geometry = (*start, *shape, *widen(strides[flip], ndim, 0))
        yield PADDING if PADDING in members else members[0], offset, geometry


class StageTensors(Generic[Rule]):
    """The local tensors of a pipeline stage before any cut, each with its rule for cutting."""

    def __init__(self, model: ModelSpec, entries: Iterable[tuple[Fused, Rule]]) -> None:
        """An entry that repeats an earlier one's tensors and rule becomes its alias."""
        self._ndim = catalog_of(model).ndim
        self._entries: dict[tuple[tuple[int, ...], Form, Rule], list[str]] = {}
        for fused, rule in entries:
            self._entries.setdefault((fused.tensors, fused.form, rule), []).append(fused.name)
        alike: dict[tuple[Form, Rule], list[tuple[int, ...]]] = {}
        for local, (tensors, form, rule) in enumerate(self._entries):
            alike.setdefault((form, rule), []).append((local, *tensors))
        self._alike = {key: np.array(rows, np.int64) for key, rows in alike.items()}
        self.rules = [rule for _, _, rule in self._entries]
        """By local tensor."""

    def group(self, members: Sequence[int], cutter: Cutter[Rule]) -> RankGroup:
        return RankGroup(members, partial(self._pieces, cutter), partial(self._locals, cutter))

    def _windows(self, cutter: Cutter[Rule]) -> dict[tuple[Form, Rule], Window]:
        windows = {key: tuple(map(tidy, cutter(key[1], key[0].shape))) for key in self._alike}
        for window in windows.values():
            as_shape(window_shape(window), "a rank's tensor, fused and padded")
        return windows

    def _locals(self, cutter: Cutter[Rule]) -> list[Local]:
        cuts = {key: (window_shape(w), w) for key, w in self._windows(cutter).items()}
        return [
            Local(name, cuts[form, rule][0], tensors[0], cuts[form, rule][1], tuple(aliases))
            for (tensors, form, rule), (name, *aliases) in self._entries.items()
        ]

    def _pieces(self, cutter: Cutter[Rule]) -> Pieces:
        blocks: list[Ints] = []
        for (form, rule), window in self._windows(cutter).items():
            rows = self._alike[form, rule]
            tensors = rows[:, 1:].reshape(len(rows), -1, len(form.shapes))
            pitch = 0
            if form.experts:
                tensors = tensors[:, [e for low, high in window[0] for e in range(low, high)]]
                pitch, window = row_major(window_shape(window))[0], window[1:]
            for member, offset, geometry in _boxes(form, window, self._ndim):
                block = np.empty((*tensors.shape[:2], 3 + len(geometry)), np.int64)
                block[..., 0] = PADDING if member == PADDING else tensors[..., member]
                block[..., 1] = rows[:, :1]
                block[..., 2] = offset + pitch * np.arange(tensors.shape[1])
                block[..., 3:] = geometry
                blocks.append(block.reshape(-1, block.shape[-1]))
        return Pieces.join(blocks, self._ndim)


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


Cuts: TypeAlias = tuple[Cut, ...]
_Table: TypeAlias = StageTensors[Cuts] | LiveTensors[Cuts]


def _row_cut(rules: Sequence[Cuts]) -> Cut | None:
    """FSDP's: the cut into the most parts that comes last wherever its axis is used."""
    uses = Counter(cut.axis for cuts in rules for cut in cuts)
    lasts = Counter(cuts[-1] for cuts in rules if cuts)
    found = [c for c, n in lasts.items() if (c.dim, c.sections, n) == (0, 1, uses[c.axis])]
    return max(found, key=lambda cut: cut.parts, default=None)


def _stack(table: _Table, cut: Cut, coordinates: tuple[int, ...]) -> Stack:
    whole = table.group(
        (), lambda cuts, shape: placed_window(coordinates, [c for c in cuts if c != cut], shape)
    )
    is_cut = [cut in cuts for cuts in table.rules]
    return Stack(whole.pieces, lambda: [x.shape for x in whole.locals()], is_cut, cut.parts)


def _pieces(chunk: Chunk, group: RankGroup) -> Pieces:
    return chunk.stack.chunk(chunk.number) if chunk.stack.slabs else group.pieces()


def placed_groups(
    table: _Table, members_at: Mapping[tuple[int, ...], Sequence[int]]
) -> Iterator[RankGroup]:
    """`members_at` gives the members at each of the mesh's coordinates."""
    cut, stacks = _row_cut(table.rules), dict[tuple[int, ...], Stack]()
    for at, members in members_at.items():
        group = table.group(members, partial(placed_window, at))
        if cut:
            if (others := (*at[: cut.axis], 0, *at[cut.axis + 1 :])) not in stacks:
                stacks[others] = _stack(table, cut, others)
            chunk = Chunk(stacks[others], at[cut.axis])
            group = replace(group, pieces=partial(_pieces, chunk, group), chunk=chunk)
        yield group
