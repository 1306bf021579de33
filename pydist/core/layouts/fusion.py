"""Every built-in layout in one form: fuse logical tensors, then keep a window of the result.

A layout lists the local tensors of a pipeline stage as they are before any cut, each with a *rule*
for cutting it. A rule is any hashable value. For each group of ranks, the layout then gives a
*cutter*, which turns a rule and a shape into that group's window.

There are two such lists. In `StageTensors`, which comes from a family's table, fusing is a
transpose, a concatenation along dim 0 and a stack over experts, each optional. In `LiveTensors`, it
is whatever transformers does to load a converted model, which is known as strided runs. Layers
repeat, so both work a window out once for all alike tensors, and then apply it as an array.

`placed_groups` is for layouts whose rules are DTensor placements on a mesh.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from pydist.core.geometry.pieces import PADDING, ChunkedPieces, Pieces
from pydist.core.geometry.strided_copy import StridedCopy, chain, piece_rows, window_copies
from pydist.core.geometry.views import Ints, row_major, widen
from pydist.core.geometry.windows import (
    Ranges,
    ShardPlacement,
    Window,
    merge_ranges,
    placed_window,
    ranges_with_offsets,
    window_shape,
)
from pydist.core.layouts.groups import LocalTensor, RankGroup, StackChunk
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.converted import Converted
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.values import as_shape

Rule = TypeVar("Rule", bound=Hashable)
Cutter: TypeAlias = Callable[[Rule, tuple[int, ...]], Window]
"""Gives one rank's window for a rule and a fused shape."""

_POSITION_OF_ROLE = {"k": 1, "v": 2, "up": 1, "expert_up": 1, "shared_up": 1, "kv_down": 1}
"""The order in which tensors are concatenated. Any other role, such as q or gate, comes first."""


class FusedForm(NamedTuple):
    """How a fused tensor is put together, whichever logical tensors it is made of."""

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the members that are concatenated, after any transpose."""
    experts: int
    """The size of the leading dim, or 0 where there is none."""
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the fused tensor."""
        shape = self.shapes[0]
        if shape:  # A scalar has no rows to add up.
            shape = (sum(member[0] for member in self.shapes), *shape[1:])
        return (self.experts, *shape) if self.experts else shape


class Fused(NamedTuple):
    """A local tensor before any cut."""

    name: str
    tensors: tuple[int, ...]
    """The logical tensors that it is made of, expert by expert."""
    form: FusedForm


def fuse(
    model: ModelSpec,
    name: str,
    members: Sequence[LogicalTensor],
    *,
    stack: bool = False,
    transpose: bool = False,
) -> Fused:
    """Concatenate logical tensors along dim 0, in the order of their roles.

    With `stack`, each expert's are concatenated, and the experts make a new leading dim. With
    `transpose`, tensors that are stored as (in, out) become (out, in).
    """
    ordered = sorted(members, key=_fusing_order)
    experts = (ordered[-1].expert or 0) + 1 if stack else 0
    transposed = transpose and ordered[0].transposed
    first_expert = ordered[: len(ordered) // (experts or 1)]
    shapes = tuple(member.shape[::-1] if transposed else member.shape for member in first_expert)
    ids = catalog_of(model).ids
    tensors = tuple(ids[member.name] for member in ordered)
    return Fused(name, tensors, FusedForm(shapes, experts, transposed))


def _fusing_order(member: LogicalTensor) -> tuple[int, int]:
    return member.expert or 0, _POSITION_OF_ROLE.get(member.role or "", 0)


def _sections(ranges: Ranges, bounds: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """Cut one dim's ranges at the bounds between the members. Past the last bound lies padding.

    Each section is: its member or PADDING, its start in that member, its size, and its start in
    the window.
    """
    member_count = len(bounds) - 1
    for low, high, window_start in ranges_with_offsets(ranges):
        for member, (member_begin, member_end) in enumerate(pairwise([*bounds, high])):
            begin = max(low, member_begin)
            end = min(high, member_end)
            if begin < end:
                owner = member if member < member_count else PADDING
                yield owner, begin - member_begin, end - begin, window_start + begin - low


def _boxes(
    form: FusedForm, window: Window, ndim: int
) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """The pieces in one expert's window. What lies past the end of a dim is padding.

    Each is: its member or PADDING, its offset, and its start, shape and strides in one row.
    """
    window = window or (((0, 1),),)  # A scalar counts as one row.
    strides = row_major(window_shape(window))
    # The members lie one after another along dim 0, and each spans all the other dims.
    row_bounds = [0, *accumulate(shape[0] if shape else 1 for shape in form.shapes)]
    bounds_by_dim = [row_bounds, *([0, size] for size in form.shapes[0][1:])]
    as_stored = slice(None, None, -1 if form.transposed else 1)
    for sections in product(*map(_sections, window, bounds_by_dim)):
        owners, start, shape, corner = zip(*sections, strict=True)
        member = PADDING if PADDING in owners else owners[0]
        offset = sum(index * stride for index, stride in zip(corner, strides, strict=True))
        geometry = (
            *widen(start[as_stored], ndim, 0),
            *widen(shape[as_stored], ndim, 1),
            *widen(strides[as_stored], ndim, 0),
        )
        yield member, offset, geometry


class StageTensors(Generic[Rule]):
    """The local tensors of a pipeline stage before any cut, each with its rule for cutting.

    An entry that repeats an earlier one's tensors and rule becomes its alias.
    """

    def __init__(self, model: ModelSpec, entries: Iterable[tuple[Fused, Rule]]) -> None:
        self._ndim = catalog_of(model).ndim
        self._names: dict[tuple[tuple[int, ...], FusedForm, Rule], list[str]] = {}
        """The name and the aliases of each local tensor."""
        for fused, rule in entries:
            self._names.setdefault((fused.tensors, fused.form, rule), []).append(fused.name)
        self.rules = [rule for _, _, rule in self._names]
        """The rule of each local tensor."""

        alike: dict[tuple[FusedForm, Rule], list[tuple[int, ...]]] = {}
        for local, (tensors, form, rule) in enumerate(self._names):
            alike.setdefault((form, rule), []).append((local, *tensors))
        self._alike = {key: np.array(rows, np.int64) for key, rows in alike.items()}
        """For each form and rule, a row for each local tensor: its number, and its logical ones."""

    def group(self, members: Sequence[int], cutter: Cutter[Rule]) -> RankGroup:
        """The group of ranks that keep the windows which `cutter` gives."""
        return RankGroup(members, partial(self._pieces, cutter), partial(self._locals, cutter))

    def _windows(self, cutter: Cutter[Rule]) -> dict[tuple[FusedForm, Rule], Window]:
        windows = {
            (form, rule): tuple(map(merge_ranges, cutter(rule, form.shape)))
            for form, rule in self._alike
        }
        for window in windows.values():
            # Padding can take a tensor past the limit on sizes.
            as_shape(window_shape(window), "a rank's tensor, fused and padded")
        return windows

    def _locals(self, cutter: Cutter[Rule]) -> list[LocalTensor]:
        kept = {key: (window_shape(each), each) for key, each in self._windows(cutter).items()}
        local_tensors = []
        for (tensors, form, rule), (name, *aliases) in self._names.items():
            shape, window = kept[form, rule]
            local_tensors.append(LocalTensor(name, shape, tensors[0], window, tuple(aliases)))
        return local_tensors

    def _pieces(self, cutter: Cutter[Rule]) -> Pieces:
        blocks: list[Ints] = []
        for (form, rule), window in self._windows(cutter).items():
            rows = self._alike[form, rule]
            local = rows[:, :1]
            # Indexed by local tensor, expert and member.
            tensors = rows[:, 1:].reshape(len(rows), -1, len(form.shapes))
            expert_numel = 0
            if form.experts:
                experts = [expert for low, high in window[0] for expert in range(low, high)]
                tensors = tensors[:, experts]
                expert_numel = row_major(window_shape(window))[0]
                window = window[1:]
            expert_offsets = expert_numel * np.arange(tensors.shape[1])

            for member, offset, geometry in _boxes(form, window, self._ndim):
                # A row of `Pieces` for each local tensor and expert.
                block = np.empty((*tensors.shape[:2], 3 + len(geometry)), np.int64)
                block[..., 0] = PADDING if member == PADDING else tensors[..., member]
                block[..., 1] = local
                block[..., 2] = offset + expert_offsets
                block[..., 3:] = geometry
                blocks.append(block.reshape(-1, block.shape[-1]))
        return Pieces.join(blocks, self._ndim)


class _Recipe(Generic[Rule]):
    """How some alike live tensors are filled and cut, whichever logical tensors fill them.

    Each of `runs` leads into the live tensor, and comes with the shape of the logical tensor that
    it leaves, or with None if it is padding.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        rule: Rule,
        runs: Sequence[tuple[tuple[int, ...] | None, StridedCopy]],
    ) -> None:
        self.shape = shape
        self.rule = rule
        self.users: list[list[int]] = []
        """For each local tensor made this way: its number, and the logical tensor of each run."""
        self._runs = runs
        self._run_begins = np.array([run.dst for _, run in runs], np.int64)
        self._run_ends = np.array([run.dst_end for _, run in runs], np.int64)

    def pieces(self, window: Window, ndim: int) -> Iterable[Ints]:
        """Blocks of rows of `Pieces`, for that window of each of the users."""
        users = np.array(self.users, np.int64)
        for to_local in window_copies(self.shape, window):
            read_end = to_local.reversed.dst_end
            may_overlap = (self._run_begins < read_end) & (to_local.src < self._run_ends)
            for number in np.flatnonzero(may_overlap).tolist():
                logical_shape, to_live = self._runs[number]
                placeholder = PADDING if logical_shape is None else 0
                for run in chain(to_live, to_local):
                    rows = piece_rows(placeholder, 0, run, logical_shape or (), ndim)
                    # Repeat the rows for each user, with its logical tensor and its own number.
                    block = np.tile(rows, (len(users), 1))
                    block[:, :2] = np.repeat(users[:, [1 + number, 0]], len(rows), axis=0)
                    yield block


class LiveTensors(Generic[Rule]):
    """A converted model's live tensors before any cut, each with its rule for cutting.

    It is used like `StageTensors`. An entry that repeats an earlier one's logical tensors and rule
    becomes its alias.
    """

    def __init__(self, model: ModelSpec, entries: Iterable[tuple[str, Rule]]) -> None:
        converted = model.structure
        assert isinstance(converted, Converted)
        self._ndim = catalog_of(model).ndim
        self._recipes: dict[object, _Recipe[Rule]] = {}
        self._entries: dict[object, tuple[_Recipe[Rule], int, list[str]]] = {}
        """For each local tensor: its recipe, one of its logical tensors, and its names."""
        logical_shapes = [*model.shapes.values(), None]  # PADDING finds the None.
        for name, rule in entries:
            members = converted.members[name]
            shape = converted.live.shapes[name]
            runs = tuple((logical_shapes[tensor], run) for tensor, run in members)
            recipe = self._recipes.get((shape, rule, runs))
            if recipe is None:
                recipe = self._recipes[shape, rule, runs] = _Recipe(shape, rule, runs)

            tensors = [tensor for tensor, _ in members]
            main_tensor = max(tensors, default=PADDING)
            # A tensor that is all padding is no alias of another such tensor.
            identity = (recipe, *tensors, name if main_tensor == PADDING else None)
            if identity not in self._entries:
                recipe.users.append([len(self._entries), *tensors])
                self._entries[identity] = recipe, main_tensor, []
            _, _, names = self._entries[identity]
            names.append(name)
        self.rules = [recipe.rule for recipe, _, _ in self._entries.values()]
        """The rule of each local tensor."""

    def group(self, members: Sequence[int], cutter: Cutter[Rule]) -> RankGroup:
        """The group of ranks that keep the windows which `cutter` gives."""
        return RankGroup(members, partial(self._pieces, cutter), partial(self._locals, cutter))

    def _pieces(self, cutter: Cutter[Rule]) -> Pieces:
        blocks: list[Ints] = []
        for recipe in self._recipes.values():
            blocks += recipe.pieces(cutter(recipe.rule, recipe.shape), self._ndim)
        return Pieces.join(blocks, self._ndim)

    def _locals(self, cutter: Cutter[Rule]) -> list[LocalTensor]:
        windows = {recipe: cutter(recipe.rule, recipe.shape) for recipe in self._recipes.values()}
        local_tensors = []
        for recipe, tensor, (name, *aliases) in self._entries.values():
            window = windows[recipe]
            shape = window_shape(window)
            local_tensors.append(LocalTensor(name, shape, tensor, window, tuple(aliases)))
        return local_tensors


Cuts: TypeAlias = tuple[ShardPlacement, ...]
"""The rule of a DTensor: its placements, in the order in which they are applied."""
PlacedTensors: TypeAlias = StageTensors[Cuts] | LiveTensors[Cuts]


def placed_groups(
    tensors: PlacedTensors, members_at: Mapping[tuple[int, ...], Sequence[int]]
) -> Iterator[RankGroup]:
    """The groups of a mesh. `members_at` has the members at each of the mesh's coordinates.

    FSDP may cut rows over thousands of ranks. So the groups along its axis share one
    `ChunkedPieces`, from which each one's pieces follow by arithmetic.
    """
    row_cut = _fsdp_cut(tensors.rules)
    stacks: dict[tuple[int, ...], ChunkedPieces] = {}
    for coordinates, members in members_at.items():
        group = tensors.group(members, partial(placed_window, coordinates))
        if row_cut:
            axis = row_cut.axis
            first_on_axis = (*coordinates[:axis], 0, *coordinates[axis + 1 :])
            if first_on_axis not in stacks:
                stacks[first_on_axis] = _stack_before(row_cut, tensors, first_on_axis)
            chunk = StackChunk(stacks[first_on_axis], coordinates[axis])
            group = replace(group, pieces=partial(_chunk_pieces, chunk, group), chunk=chunk)
        yield group


def _fsdp_cut(rules: Sequence[Cuts]) -> ShardPlacement | None:
    """The plain cut of dim 0 that comes last wherever its axis is used. The most parts win."""
    uses_of_axis = Counter(cut.axis for cuts in rules for cut in cuts)
    times_last = Counter(cuts[-1] for cuts in rules if cuts)
    candidates = [
        cut
        for cut, count in times_last.items()
        if cut.dim == 0 and cut.sections == 1 and count == uses_of_axis[cut.axis]
    ]
    return max(candidates, key=lambda cut: cut.parts, default=None)


def _stack_before(
    row_cut: ShardPlacement, tensors: PlacedTensors, coordinates: tuple[int, ...]
) -> ChunkedPieces:
    """What the ranks along the axis of `row_cut` hold between them, after all the other cuts."""

    def window_before(cuts: Cuts, shape: tuple[int, ...]) -> Window:
        return placed_window(coordinates, [cut for cut in cuts if cut != row_cut], shape)

    def shapes() -> list[tuple[int, ...]]:
        return [local.shape for local in whole.locals()]

    whole = tensors.group((), window_before)
    is_cut = [row_cut in cuts for cuts in tensors.rules]
    return ChunkedPieces(whole.pieces, shapes, is_cut, row_cut.parts)


def _chunk_pieces(chunk: StackChunk, group: RankGroup) -> Pieces:
    """A chunk's pieces, by arithmetic if the stack's chunks are boxes, or else from its window."""
    return chunk.stack.chunk(chunk.number) if chunk.stack.slabs else group.pieces()
