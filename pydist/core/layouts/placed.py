"""The groups of a mesh whose tensors are cut by DTensor placements."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.placement import Cut, placed_window
from pydist.core.geometry.stack import Stack
from pydist.core.layouts.assembly import LiveTensors
from pydist.core.layouts.fusion import StageTensors
from pydist.core.layouts.groups import Chunk, RankGroup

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
