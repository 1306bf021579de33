"""Which engines share a connection, and what becomes of the others when one of them fails.

Servers that are alike share one, and so one plan, in which they pass the weights on to one another.
Every method but `close` is collective among the trainer's ranks, which all decide alike.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from pydist.core.errors import PydistError, RankError, some
from pydist.core.planning.report import ReshardReport
from pydist.engines.member import Member, at_once
from pydist.engines.site import Site, Trainer, survey
from pydist.tensors.warning import warn


class _Finding(NamedTuple):
    """Why a site failed. Its members go by their positions."""

    silent: dict[int, str]
    """Those that do not answer, with why."""
    blamed: list[int]
    is_the_trainers: bool
    """Whether its own weights were refused, as they would be for any engine."""


def _alike(members: Iterable[Member]) -> list[list[Member]]:
    kinds: dict[object, list[Member]] = {}
    for member in members:
        is_alone = member.outline.kind is None or member.has_failed or member.keeps_apart
        kinds.setdefault(member if is_alone else member.outline.kind, []).append(member)
    return list(kinds.values())


def _keep_apart(members: Sequence[Member], error: Exception) -> None:
    """They could not be joined together, and each could be alone."""
    if len({member.outline.kind for member in members}) > 1:
        return
    for member in members:
        member.keeps_apart = True
    names = some([member.name for member in members])
    warn(f"{names} each get their own copy of the weights: {error}", RuntimeWarning)


class Fleet:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._sites: list[Site] = []

    def _connected(self, members: list[Member], cleanup: ExitStack) -> list[Site]:
        cleanup.callback((site := Site(members, self.trainer)).close)
        try:
            site.connect()
        except (PydistError, RankError) as error:
            if len(members) == 1:
                error.args = (f"cannot connect to {members[0].name}: {error}",)
                raise
            sites = [x for member in members for x in self._connected([member], cleanup)]
            _keep_apart(members, error)
            return sites
        return [site]

    def _survey(self, members: Sequence[Member]) -> None:
        try:
            with self.trainer.collective("connect_engines") as channel:
                survey(channel, members)
        except (PydistError, RankError) as error:
            if len(members) == 1:
                error.args = (f"cannot connect to {members[0].name}: {error}",)
                raise
            for member in members:
                self._survey([member])

    def add(self, members: Sequence[Member]) -> None:
        """All of them, or none."""
        if len(members) > 1:
            self._survey(members)
        with ExitStack() as cleanup:
            sites = [site for group in _alike(members) for site in self._connected(group, cleanup)]
            cleanup.pop_all()
        self._sites += sites

    def keep_only(self, members: Iterable[Member]) -> list[Site]:
        """End the connections that no longer fit. New ones are made when they are first used."""
        groups = _alike(members)
        for site in self._sites:
            if site.members not in groups:
                site.close()
        old = {tuple(site.members): site for site in self._sites}
        self._sites = [old.get(tuple(group)) or Site(group, self.trainer) for group in groups]
        return self._sites

    def _inquire(self, site: Site, error: Exception) -> _Finding:
        """Rank 0 gives the orders, so its error counts."""
        silent, members = dict[int, str](), site.members

        def ask(member: Member) -> None:
            if member.control and (why := member.control.silence()):
                silent[members.index(member)] = why

        with self.trainer.collective("Engines.update") as channel, channel.together() as ballot:
            at_once(members, ask)
            ranks = set(getattr(error, "ranks", ()))
            blamed = [i for i, member in enumerate(members) if ranks.intersection(member.workers)]
            is_refused = isinstance(error, PydistError) or (
                type(error) is RankError and bool(ranks) and max(ranks) < channel.size
            )
            is_early = site.has_met and getattr(error, "destination", None) == "untouched"
            ballot.vote("finding", _Finding(silent, blamed, is_refused and is_early and not silent))
        return ballot.tally("finding", _Finding)[0]

    def _bring(
        self, site: Site, update: Callable[[Site], ReshardReport], faults: dict[Member, Exception]
    ) -> list[ReshardReport]:
        """If that fails for several, try those that seem well together, and the rest one by one."""
        try:
            return [update(site)]
        except Exception as caught:
            error, members = caught, site.members
        if len(members) == 1 or (finding := self._inquire(site, error)).is_the_trainers:
            faults |= dict.fromkeys(members, error)
            members[0].has_failed = len(members) == 1
            at_once(members, Member.give_up)
            return []
        silent = {members[index]: why for index, why in finding.silent.items()}
        suspects = {*silent, *(members[index] for index in finding.blamed)}
        well = [member for member in members if suspects and member not in suspects]
        groups = [well] * bool(well) + [[x] for x in members if x not in silent and x not in well]
        reports, parts = [], [Site(group, self.trainer) for group in groups]
        self._sites += parts
        for part in parts:
            reports += self._bring(part, update, faults)
        for member, why in silent.items():
            faults[member], member.has_failed = RankError(why), True
        at_once(silent, Member.give_up)
        if not site.has_met and not suspects and faults.keys().isdisjoint(members):
            _keep_apart(members, error)
        return reports

    def update(
        self, members: Sequence[Member], update: Callable[[Site], ReshardReport]
    ) -> tuple[list[ReshardReport], dict[Member, Exception]]:
        reports, faults = [], dict[Member, Exception]()
        sites = list(self.keep_only(members))
        for member in members:
            member.has_failed = False
        for site in sites:
            reports += self._bring(site, update, faults)
        return reports, {member: faults[member] for member in members if member in faults}

    def close(self) -> None:
        while self._sites:
            self._sites.pop().close()
