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
from pydist.shell.groups import Group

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
    passed_over: int
    """How many that were made before this one have not even been tried."""


class Identity:
    """It counts for as long as its Resharder holds it."""

    def __init__(self, plan: Planner, group: Group | None, name: str | None) -> None:
        self._plan, self._group, self._name = plan, group, name
        self._last_call: int | None = None
        self.is_tried = False
        """Whether a run has begun. One that failed may live on in a traceback, on some ranks."""
        _alive[next(_numbers)] = self

    def _is_like(self, other: "Identity") -> bool:
        a, b = (dist.group.WORLD if x._group is None else x._group for x in (self, other))
        return a is b and self._name == other._name and self._plan.digest == other._plan.digest

    def vote(self, ballot: Ballot) -> None:
        alike = [other for other in _all_alive() if self._is_like(other)]
        never_run = [other for other in alike if other._last_call is None]
        last_calls = (other._last_call for other in alike if other is not self)
        others = tuple(call for call in last_calls if call is not None)
        place = never_run.index(self) if self._last_call is None else 0
        passed_over = sum(not other.is_tried for other in never_run[:place])
        ballot.vote("the Resharder's name", self._name)
        ballot.vote("identity", _Claim(self._last_call, others, place, len(never_run), passed_over))

    def confirm(self, ballot: Ballot, call: int) -> None:
        ballot.require_same("the Resharder's name")
        claims = ballot.tally("identity", _Claim)
        are_all_new = all(claim.last_call is None for claim in claims.values())
        for (first, ours), (second, theirs) in itertools.permutations(claims.items(), 2):
            is_out_of_turn = are_all_new and ours.place != theirs.place
            have_made_as_many = ours.waiting == theirs.waiting
            if ours.last_call in theirs.others or (is_out_of_turn and have_made_as_many):
                verb = "are"
            elif are_all_new and not have_made_as_many and _is_unclear(ours, theirs):
                verb = "may be"
            else:
                continue
            raise PydistError(
                f"ranks {first} and {second} {verb} running different Resharders that have the "
                f"same plan; {_FIX}"
            )
        self._last_call = call


def _is_unclear(ours: _Claim, theirs: _Claim) -> bool:
    """Of two ranks that have different numbers of Resharders that have never run.

    The order still pairs them if one rank has only one, and the other runs its oldest untried one.
    """
    return min(ours.waiting, theirs.waiting) > 1 or ours.passed_over != theirs.passed_over


def _all_alive() -> list[Identity]:
    """Other threads make and drop Resharders, and `valuerefs` copies the table in one step."""
    identities = (reference() for reference in _alive.valuerefs())
    return [identity for identity in identities if identity is not None]


_alive: WeakValueDictionary[int, Identity] = WeakValueDictionary()
_numbers = itertools.count()
