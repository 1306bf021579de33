"""Which of a layout's ranks this process is, for calls that are not given a group."""

import weakref

from pydist.core.errors import PydistError, some
from pydist.core.layouts.layout import Layout, index_of
from pydist.shell.connection import ranks_in_connections
from pydist.shell.identity import get_global_rank, get_world_size

_discovered: dict[int, int] = {}
"""By the identity of a layout that was read off this process's weights, its rank in that."""


def remember_own_rank(layout: Layout, rank: int) -> Layout:
    _discovered[id(layout)] = rank
    weakref.finalize(layout, _discovered.pop, id(layout), None)
    return layout


def own_rank(layout: Layout) -> int:
    """Refuses to guess where the layout's ranks may be those of another group than the job's."""
    if len(layout.ranks) == 1:
        return layout.ranks[0]
    if id(layout) in _discovered:
        return _discovered[id(layout)]
    rank, size, holds = get_global_rank(), get_world_size(), index_of(layout).holds
    others = [other for other in ranks_in_connections() if other != rank and holds(other)]
    if others or max(layout.ranks) >= size or not holds(rank):
        also = f", and rank {others[0]} of a connection" if others else ""
        raise PydistError(
            f"the layout is on ranks {some(layout.ranks)}, and this process is rank {rank} of "
            f"{size} in its job{also}; say which shard it holds with rank="
        )
    return rank
