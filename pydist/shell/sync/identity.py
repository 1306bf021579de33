"""Tells Resharders with equal plans apart, so that ranks cannot run them in different orders.

Once Resharders have run together, each remembers the number of that call. Before that, they pair up
in the order in which each rank made them, or by name.
"""

import itertools
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch.distributed as dist

from pydist.core.errors import PydistError
from pydist.core.job.ballot import Ballot
from pydist.core.planning.planner import Planner
from pydist.shell.group.groups import Group
from pydist.tensors.warning import warn

_FIX = (
    "run them in the same order everywhere, close those that are not in use, or give each a name="
)


class _Claim(NamedTuple):
    last_call: int | None
    others: tuple[int, ...]
    """The last calls of this rank's other Resharders with the same plan."""
    place: int
    waiting: int
    """How many of them have never run. This one is at `place` among those, if it has not."""


class Identity:
    """It counts for as long as its Resharder holds it."""

    def __init__(self, plan: Planner, group: Group | None, name: str | None) -> None:
        self._plan, self._group, self._name = plan, group, name
        self._last_call: int | None = None
        _alive[next(_numbers)] = self

    def _is_like(self, other: "Identity") -> bool:
        a, b = (dist.group.WORLD if x._group is None else x._group for x in (self, other))
        return a is b and self._name == other._name and self._plan.digest == other._plan.digest

    def vote(self, ballot: Ballot) -> None:
        alike = [other for other in list(_alive.values()) if self._is_like(other)]
        waiting = [other for other in alike if other._last_call is None]
        others = tuple(x._last_call for x in alike if x is not self and x._last_call is not None)
        place = waiting.index(self) if self._last_call is None else 0
        ballot.vote("the Resharder's name", self._name)
        ballot.vote("identity", _Claim(self._last_call, others, place, len(waiting)))

    def confirm(self, ballot: Ballot, call: int) -> None:
        ballot.require_same("the Resharder's name")
        claims = ballot.tally("identity", _Claim)
        is_new = all(claim.last_call is None for claim in claims.values())
        for (first, a), (second, b) in itertools.permutations(claims.items(), 2):
            out_of_turn = is_new and a.waiting == b.waiting and a.place != b.place
            is_unclear = is_new and a.waiting != b.waiting and min(a.waiting, b.waiting) > 1
            if a.last_call in b.others or out_of_turn or is_unclear:
                raise PydistError(
                    f"ranks {first} and {second} {'may be' if is_unclear else 'are'} running "
                    f"different Resharders that have the same plan; {_FIX}"
                )
        self._last_call = call
        if is_new and len({claim.place for claim in claims.values()}) > 1:
            warn(f"only some ranks have made several such Resharders; {_FIX}")


_alive: WeakValueDictionary[int, Identity] = WeakValueDictionary()
_numbers = itertools.count()
