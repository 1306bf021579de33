"""All that a Resharder sets up between ranks, and keeps for as long as it fits their tensors."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch

from pydist._warnings import warn
from pydist.copy.kernels import distrust
from pydist.copy.scratch import Scratch
from pydist.core.errors import RankError
from pydist.core.job.ballot import Ballot
from pydist.core.planning.pace import Budget
from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import NCCL, Route, TransportOption
from pydist.core.planning.transforms import CAST, Transform
from pydist.reshard.codecs.codec import Encoding
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.device_waits import wait_for_streams
from pydist.reshard.executor.program import Program
from pydist.reshard.executor.rounds import drive, rounds
from pydist.reshard.transports.direct_read import Pull
from pydist.reshard.transports.topology import Topology, topology_of
from pydist.reshard.transports.transport import Transport
from pydist.reshard.verification import Mismatch, compare_ends
from pydist.reshard.wiring import Wiring, wire
from pydist.shell.channel import Collective


def _key(work: RankWork, run: RunTensors) -> tuple[list[torch.device], object]:
    """What routes and lanes depend on: where the tensors are, and in which dtypes they travel."""
    return run.accelerators[:1], (work, work.casts_between_ranks and type(run.transform))


def prepare_encoding(channel: Collective, encoding: Encoding, run: RunTensors) -> int:
    """Collective. Returns the bytes that this rank has sent."""
    steps, sent_bytes = encoding.prepare(run), 0
    for _ in range(encoding.exchanges):
        with channel.all_or_raise():
            sends, receives = next(steps)
        with channel.abort_on_error():
            channel.swap(sends.items(), receives.items())
        sent_bytes += sum(tensor.nbytes for tensor in sends.values())
    with channel.abort_on_error():
        next(steps, None)
    return sent_bytes


class Paths:
    def __init__(
        self, plan: Planner, option: TransportOption, staging_bytes: int, keep_mapped: bool
    ) -> None:
        self._plan, self._option, self._staging_bytes = plan, option, staging_bytes
        self._keep_mapped = keep_mapped
        self._key: tuple[list[torch.device], object] = [], None
        self._has_warned, self._stream_bytes, self.wire_bytes = False, 0, 0
        self._avoided: set[tuple[int, Route]] = set()
        """Peers, each with a route by which a wrong value came."""
        self._wiring: Wiring | None = None
        self._wired_as: object = None
        self._program: Program | None = None
        self._pull: Pull | None = None
        self.drop()

    @property
    def is_set_up(self) -> bool:
        return self._wiring is not None

    def _unwire(self) -> None:
        if self._wiring:
            self._wiring.close()
        if self._program:
            self._program.lanes = ()
        self._wiring = None

    def drop(self) -> None:
        self._unwire()
        self.unmap()
        self._pull = self._program = None
        self.scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes)

    def free_staging(self) -> None:
        """The compiled copies stay, unless they hold some."""
        if self._wiring and self._wiring.transports:
            self._unwire()
        if self.scratch.nbytes:
            self.scratch, self._program = self.scratch.afresh(), None
            if self._pull:
                self._pull.forget_copies()

    def unmap(self) -> None:
        if self._pull:
            self._pull.unmap()

    def vote(self, ballot: Ballot, work: RankWork, run: RunTensors) -> None:
        """Say what is out of date here."""
        needs = set[str]()
        if self._pull is None or self._key != _key(work, run):
            needs.add("everything")
        else:
            if not (self._wiring and all(each.is_usable for each in self._wiring.transports)):
                needs.add("lanes")
            self._pull.offers.look(run.src.memory)
            needs |= {"offers"} if self._pull.offers.are_stale else set()
            needs |= {"mappings"} if self._pull.peers else set()
            if self._program is None or self._program.signature != run.signature:
                needs.add("copies")
        ballot.vote("needs", sorted(needs))

    def prepare(self, channel: Collective, needs: set[str], run: RunTensors) -> None:
        """Collective. Set up what any rank lacks. It can fail on one, and writes no weight."""
        try:
            self._prepare(channel, needs, run.work, run)
        except BaseException:
            self.drop()
            raise
        assert self._program is not None
        assert self._pull is not None
        self.wire_bytes = prepare_encoding(channel, self._program.encoding, run)
        with channel.abort_on_error():
            self.wire_bytes += self._pull.lend(channel, run) + self._stream_bytes

    def _topology(
        self,
        channel: Collective,
        work: RankWork,
        transform: Transform,
        accelerators: Sequence[torch.device],
    ) -> Topology:
        nodes = self._plan.nodes
        node = int(nodes[channel.rank]) if channel.rank < len(nodes) else 0
        return topology_of(
            channel, work, transform, accelerators, node, self._option, self._avoided
        )

    def start_nccl(
        self, channel: Collective, work: RankWork, accelerators: Sequence[torch.device]
    ) -> None:
        """Collective. Try the links that will take NCCL, and free their staging again.

        The session keeps the communicator, or remembers that it could not be started.
        """
        topology = self._topology(channel, work, CAST, accelerators)
        wiring = wire(channel, topology.only_by(NCCL), self._option, self._staging_bytes)
        wiring.close()
        with channel.all_or_raise():
            self._warn(list(wiring.setbacks))

    def _prepare(
        self, channel: Collective, needs: set[str], work: RankWork, run: RunTensors
    ) -> None:
        if "everything" in needs:
            self.drop()
            topology = self._topology(channel, work, run.transform, run.accelerators)
            self._pull = Pull(topology, run)
            self._stream_bytes = int(topology.streams[0].sizes_bytes.sum())
            if work.scaling:
                self.scratch = Scratch(Budget.of(self._staging_bytes).scratch_bytes // 2)
            self._pull.offers.look(run.src.memory)
            self._key, needs = _key(work, run), {"offers"}
        assert self._pull is not None
        if needs - {"copies", "lanes"} and self._pull.settle(channel, run, renew="offers" in needs):
            self._program = None
            needs.add("lanes")
        if "lanes" in needs or self._wiring is None:
            self._unwire()
            self._wiring = wire(channel, self._pull.rest, self._option, self._staging_bytes)
            if self._program and self._wiring.signature == self._wired_as:
                self._program.lanes = self._wiring.lanes
            else:
                self._program, self._wired_as = None, self._wiring.signature
            needs.add("copies")
        if needs - {"mappings"}:
            with channel.all_or_raise():
                if self._program is None or self._program.signature != run.signature:
                    self._program = Program(work, self._wiring.lanes, self.scratch, run)
                self._pull.compile(run, self._program.encoding)
                self._warn([*self._pull.setbacks, *self._wiring.setbacks])
                self._pull.setbacks.clear()

    def _warn(self, setbacks: list[str]) -> None:
        if setbacks and not self._has_warned:
            self._has_warned = True
            warn(f"{setbacks[0]}; some links take a slower route", RuntimeWarning)

    def avoid(self, mismatches: Sequence[Mismatch], run: RunTensors, undo: ExitStack) -> bool:
        """Give up whatever brought this rank's wrong values, where there is a slower way.

        Both ends of a link decide alike. Returns whether there was one.
        """
        assert self._pull is not None
        assert self._wiring is not None
        rank, has_way = run.work.rank, False
        undo.callback(self.drop)
        for sender, receiver, text in (x for x in mismatches if rank in (x.sender, x.receiver)):
            peer = sender + receiver - rank
            if peer in (self._pull.inbound if rank == receiver else self._pull.outbound):
                route = self._pull.route
            elif peer != rank and peer not in self._wiring.stuck:
                route = next(x.route for x in self._wiring.transports if peer in x.peers)
            else:
                for restore in filter(None, map(distrust, run.accelerators)):
                    undo.callback(restore)
                    warn(f"{text}, so it was copied again without pydist's kernels", RuntimeWarning)
                    has_way = True
                continue
            self._avoided.add((peer, route))
            undo.callback(self._avoided.discard, (peer, route))
            warn(f"by {route.name}, {text}, so it was sent again by a slower route", RuntimeWarning)
            has_way = True
        return has_way

    def move(self, channel: Collective, run: RunTensors) -> None:
        assert self._program is not None
        try:
            drive(rounds(self._program, self._transports, run))
        except BaseException:
            with suppress(RankError):  # Staging and mappings are about to be freed.
                wait_for_streams(run.accelerators, channel.timeout)
            raise
        wait_for_streams(run.accelerators, channel.timeout)
        if not self._keep_mapped:
            self.unmap()

    def compare_ends(self, channel: Collective, run: RunTensors) -> list[Mismatch]:
        assert self._program is not None
        return compare_ends(channel, run, self._plan.source, self._program.encoding)

    @property
    def staging_bytes(self) -> int:
        return (self._wiring.nbytes if self._wiring else 0) + self.scratch.nbytes

    @property
    def _transports(self) -> list[Pull | Transport]:
        return [*filter(None, [self._pull]), *(self._wiring.transports if self._wiring else ())]

    @property
    def messages(self) -> int:
        return self._program.messages if self._program else 0

    def routes(self, *, shared: bool | None = None) -> dict[int, str]:
        """By peer, in order. `shared` picks those that send no message, or the others."""
        names: dict[int, list[str]] = {}
        for each in self._transports:
            for peer in each.peers if shared in (None, each.route.is_shared) else ():
                names.setdefault(peer, []).append(each.route.name)
        return {peer: " and ".join(names[peer]) for peer in sorted(names)}
