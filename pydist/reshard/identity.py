"""Tells Resharders with equal plans apart, so that ranks cannot run them in different orders.

Two such Resharders would exchange each other's weights without any error. Once Resharders have run
together, each remembers the number of that collective call, and must meet the same number again.
Before that, they pair up in the order in which each rank made them, or by name.
"""

import itertools
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch.distributed as dist

from pydist.core.errors import PydistError
from pydist.core.job.messages import Ballot
from pydist.core.planning.planner import Planner
from pydist.shell.groups import GroupLike

_FIX = (
    "run them in the same order everywhere, close those that are not in use, or give each a name="
)

_alive: WeakValueDictionary[int, "ResharderIdentity"] = WeakValueDictionary()
"""This process's identities, in the order in which they were made."""
_serial_numbers = itertools.count()


class _IdentityClaim(NamedTuple):
    """What a rank says of the Resharder that it runs, among its own with the same plan and name."""

    last_call: int | None
    """The call in which it last ran, or None if it is new."""
    others: tuple[int, ...]
    """The last calls of the others that have run."""
    place: int
    """Its position among those that are new, or 0 if it has run."""
    waiting: int
    """How many are new."""
    passed_over: int
    """How many that were made before it have not even been tried."""


class ResharderIdentity:
    """One Resharder's entry among this process's. It counts while the Resharder holds it."""

    def __init__(self, plan: Planner, group: GroupLike | None, name: str | None) -> None:
        self._plan = plan
        self._group = group
        self._name = name
        self._last_call: int | None = None
        self.is_tried = False
        """Whether a run has begun. One that failed may live on in a traceback, on some ranks."""
        _alive[next(_serial_numbers)] = self

    def _actual_group(self) -> object:
        return dist.group.WORLD if self._group is None else self._group

    def _could_be_taken_for(self, other: "ResharderIdentity") -> bool:
        return (
            self._actual_group() is other._actual_group()
            and self._name == other._name
            and self._plan.digest == other._plan.digest
        )

    def vote(self, ballot: Ballot) -> None:
        new = []
        other_calls = []
        for other in _all_alive():
            if not self._could_be_taken_for(other):
                continue
            if other._last_call is None:
                new.append(other)
            elif other is not self:
                other_calls.append(other._last_call)
        place = new.index(self) if self._last_call is None else 0
        passed_over = sum(not other.is_tried for other in new[:place])
        claim = _IdentityClaim(self._last_call, tuple(other_calls), place, len(new), passed_over)
        ballot.vote("the Resharder's name", self._name)
        ballot.vote("identity", claim)

    def confirm(self, ballot: Ballot, call: int) -> None:
        """Raise unless all ranks are running the same Resharder, and then remember this call."""
        ballot.require_same("the Resharder's name")
        claims = ballot.tally("identity", _IdentityClaim)
        are_all_new = all(claim.last_call is None for claim in claims.values())
        for first, second in itertools.permutations(claims, 2):
            verb = _conflict(claims[first], claims[second], are_all_new=are_all_new)
            if verb:
                raise PydistError(
                    f"ranks {first} and {second} {verb} running different Resharders that have the "
                    f"same plan; {_FIX}"
                )
        self._last_call = call


def _conflict(first: _IdentityClaim, second: _IdentityClaim, *, are_all_new: bool) -> str | None:
    """Whether two ranks "are" or "may be" running different Resharders. None if they are not."""
    if first.last_call in second.others:
        return "are"
    if not are_all_new:
        return None
    if first.waiting == second.waiting:
        return "are" if first.place != second.place else None
    # The ranks have different numbers of new Resharders. The order still pairs them if one rank
    # has only one, and the other runs its oldest untried one.
    if min(first.waiting, second.waiting) > 1 or first.passed_over != second.passed_over:
        return "may be"
    return None


def _all_alive() -> list[ResharderIdentity]:
    # Other threads make and drop Resharders, and `valuerefs` copies the table in one step.
    identities = (reference() for reference in _alive.valuerefs())
    return [identity for identity in identities if identity is not None]
