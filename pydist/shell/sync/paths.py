"""All that a Resharder sets up between ranks, and keeps for as long as it fits their tensors."""

import torch

from pydist.core.job.ballot import Ballot
from pydist.core.planning.pace import Budget
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import PULL, TransportOption
from pydist.shell.group.channel import Channel
from pydist.shell.sync.pull import Pull
from pydist.shell.sync.survey import take_survey
from pydist.shell.sync.wiring import Wiring, wire
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.running.program import Program
from pydist.tensors.running.rounds import drive, rounds
from pydist.tensors.running.run_tensors import RunTensors
from pydist.tensors.running.scales import Scales
from pydist.tensors.warning import warn


def _key(work: RankWork, run: RunTensors) -> tuple[list[torch.device], object]:
    """What routes and lanes depend on: where the tensors are, and in which dtypes they travel."""
    return run.accelerators[:1], (work, work.casts_between_ranks and type(run.transform))


class Paths:
    def __init__(self, option: TransportOption, staging_bytes: int) -> None:
        self._option, self._staging_bytes = option, staging_bytes
        self._key: tuple[list[torch.device], object] = [], None
        self._has_warned = False
        self._wiring: Wiring | None = None
        self._pull: Pull | None = None
        self._drop()

    def _unwire(self) -> None:
        if self._wiring:
            self._wiring.close()
        self._wiring = None
        self._program: Program | None = None

    def _drop(self) -> None:
        self._unwire()
        self.unmap()
        self._pull = None
        self.scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes)

    def release(self) -> None:
        had_staging = self._wiring is not None and self.staging_bytes > 0
        self._drop()
        if had_staging and self._key[0]:
            torch.accelerator.empty_cache()

    def unmap(self) -> None:
        if self._pull:
            self._pull.unmap()

    def vote(self, ballot: Ballot, work: RankWork, run: RunTensors) -> None:
        """Say what is out of date here."""
        needs = set[str]()
        if self._pull is None or self._program is None or self._key != _key(work, run):
            needs.add("everything")
        else:
            assert self._wiring is not None
            needs |= {"everything" for each in self._wiring.transports if not each.is_usable}
            self._pull.offers.look(run.src.memory)
            needs |= {"offers"} if self._pull.offers.are_stale else set()
            needs |= {"mappings"} if self._pull.peers else set()
            needs |= {"copies"} if self._program.signature != run.signature else set()
        ballot.vote("needs", sorted(needs))

    def prepare(
        self, channel: Channel, ballot: Ballot, work: RankWork, run: RunTensors, node: int
    ) -> None:
        """Collective. Set up what any rank lacks. It can fail on one, and writes no weight."""
        try:
            self._prepare(channel, set().union(*ballot.values("needs", set[str])), work, run, node)
        except BaseException:
            self.release()
            raise
        if scales := self.scales:
            with channel.together():
                maxima = scales.measure(run)
            with channel.midway():
                channel.swap(maxima.items(), (inbox := scales.inbox()).items())
                scales.settle(run, inbox.items())

    def _prepare(
        self, channel: Channel, needs: set[str], work: RankWork, run: RunTensors, node: int
    ) -> None:
        if "everything" in needs:
            self._drop()
            survey = take_survey(channel, work, run, node)
            # Values are scaled where they are sent from, so they cannot be pulled.
            self._pull = Pull(survey, channel.rank, "p2p" if work.scaling else self._option)
            if work.scaling:
                self.scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes // 2)
            self._pull.offers.look(run.src.memory)
            self._key, needs = _key(work, run), {"offers"}
        assert self._pull is not None
        if needs - {"copies"} and self._pull.settle(channel, run, renew="offers" in needs):
            self._unwire()
        if self._wiring is None:
            self._wiring = wire(channel, self._pull.rest, self._option, self._staging_bytes)
            needs.add("copies")
        if needs - {"mappings"}:
            with channel.together():
                self._pull.compile(run, self.scratch)
                if self._program is None or self._program.signature != run.signature:
                    self._program = Program(work, self._wiring.lanes, self.scratch, run)
                self._warn([*self._pull.setbacks, *self._wiring.setbacks])
                self._pull.setbacks.clear()

    def _warn(self, setbacks: list[str]) -> None:
        if setbacks and not self._has_warned:
            self._has_warned = True
            warn(f"{setbacks[0]}; some links take a slower route", RuntimeWarning)

    def move(self, run: RunTensors) -> None:
        assert self._pull is not None
        assert self._wiring is not None
        assert self._program is not None
        self._pull.copy(run)
        drive(rounds(self._program, self._wiring.transports, run))

    @property
    def staging_bytes(self) -> int:
        return (self._wiring.nbytes if self._wiring else 0) + self.scratch.nbytes

    @property
    def scales(self) -> Scales | None:
        return self._program.scales if self._program else None

    @property
    def messages(self) -> int:
        return self._program.messages if self._program else 0

    def routes(self, *, shared: bool | None = None) -> dict[int, str]:
        """By peer, in order. `shared` picks those that send no message, or the others."""
        pulled = self._pull.peers if self._pull and shared is not False else ()
        names = {peer: [PULL] for peer in pulled}
        for peer, route in self._wiring.routes.items() if self._wiring else ():
            if shared in (None, route.is_shared):
                names.setdefault(peer, []).append(route.name)
        return {peer: " and ".join(names[peer]) for peer in sorted(names)}
