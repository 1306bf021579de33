"""All that a `Runner` sets up between ranks, and keeps for as long as it fits their tensors.

Setting up is collective, so before each run every rank votes on what it *needs*, and all ranks
then do what any of them needs:

    everything   The rank has no topology, or its tensors have changed device or wire dtype.
    offers       A sender's tensors have moved, so receivers that read them need new handles.
    mappings     The rank takes part in direct reads, whose mappings are made for each run.
    buffers      The staging buffers have been freed, or a transport is broken.
    copies       The tensors' strides have changed, so the program must be compiled again.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch

from pydist._warnings import warn
from pydist.copy.kernels import disable_kernels
from pydist.copy.scratch import Scratch
from pydist.core.errors import RankError
from pydist.core.job.messages import Ballot
from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.routing import GLOO, NCCL, Route, TransportOption
from pydist.core.planning.schedule import StagingBudget
from pydist.core.planning.transforms import CAST, Transform
from pydist.reshard.codecs.codec import RunTensors, prepare_with_peers
from pydist.reshard.executor.program import Program
from pydist.reshard.executor.rounds import drive, rounds
from pydist.reshard.transports.builtin import LinkCourier, direct_transports
from pydist.reshard.transports.topology import Topology, topology_of
from pydist.reshard.transports.transport import DirectTransport, Transport
from pydist.reshard.verification import Mismatch, compare_ends
from pydist.reshard.wiring import Wiring, wire
from pydist.shell.collective import Collective
from pydist.shell.device_waits import wait_for_streams


def _topology_key(run: RunTensors) -> object:
    """What a topology depends on: where the tensors are, and in which dtypes they travel."""
    # A transform changes the dtypes that travel only where the two ends of a link differ in them.
    transform = type(run.transform) if run.work.casts_between_ranks else None
    return run.accelerators[:1], run.work, transform


class Connections:
    """One rank's transports, staging and compiled program, for the dense runs of one plan."""

    def __init__(
        self, plan: Planner, option: TransportOption, staging_bytes: int, keep_mapped: bool
    ) -> None:
        self._plan = plan
        self._option = option
        self._staging_bytes = staging_bytes
        self._keep_mapped = keep_mapped
        self._scratch_bytes = StagingBudget.of(staging_bytes).scratch_bytes
        self.scratch = Scratch(self._scratch_bytes)

        self._topology: Topology | None = None
        self._topology_key: object = None
        self._direct: list[DirectTransport] = []
        self._wiring: Wiring | None = None
        self._program: Program | None = None
        self._wiring_signature: object = None
        """The signature of the wiring for which the program was compiled."""

        self._avoided: set[tuple[int, Route]] = set()
        """Peers, each with a route by which a wrong value came."""
        self._why_no_nccl: str | None = None
        self.takes_nccl = False
        """Whether this rank took part in NCCL's messages when it was last wired."""
        self._has_warned = False
        self._stream_bytes = 0
        self.wire_bytes = 0
        """What this rank sent in the last run."""

    # Setting up.

    @property
    def is_set_up(self) -> bool:
        return self._wiring is not None

    def vote(self, ballot: Ballot, run: RunTensors) -> None:
        """Say what this rank needs before it can run."""
        ballot.vote("needs", sorted(self._needs(run)))

    def _needs(self, run: RunTensors) -> set[str]:
        if self._topology is None or self._topology_key != _topology_key(run):
            return {"everything"}
        needs: set[str] = set()
        for direct in self._direct:
            needs |= direct.needs(run)
        wiring = self._wiring
        if wiring is None or not all(transport.is_usable for transport in wiring.transports):
            needs.add("buffers")
        if self._program is None or self._program.signature != run.signature:
            needs.add("copies")
        return needs

    @staticmethod
    def needs_of_all(ballot: Ballot) -> set[str]:
        """What any rank has voted that it needs."""
        return set().union(*ballot.values("needs", set[str]))

    def courier(self, needs: set[str]) -> LinkCourier:
        """The way for a codec's host messages, given what any rank needs."""
        # The two ends of a link choose alike only if both have the same topology.
        if self._topology is None or "everything" in needs:
            return LinkCourier({})
        return LinkCourier(self._topology.choices)

    def prepare(self, call: Collective, needs: set[str], run: RunTensors) -> None:
        """Collective. Set up what any rank needs, and prepare the run's encoder.

        This writes no weight, so a failure leaves the destination as it was.
        """
        try:
            self._set_up(call, needs, run)
        except BaseException:
            self.drop()
            raise
        assert self._program is not None
        self.wire_bytes = prepare_with_peers(call, self._program.encoder, run)
        with call.abort_on_error():
            for direct in self._direct:
                self.wire_bytes += direct.share_derived(call, run)
        self.wire_bytes += self._stream_bytes

    def _set_up(self, call: Collective, needs: set[str], run: RunTensors) -> None:
        """Each step may add to `needs` for the steps after it, and does so alike on all ranks."""
        if "everything" in needs:
            self._start_over(call, run)
            needs = {"offers"}

        if "offers" in needs or "mappings" in needs:
            have_links_changed = self._claim_links(call, run, renew="offers" in needs)
            if have_links_changed:
                self._program = None
                needs.add("buffers")

        if "buffers" in needs or self._wiring is None:
            self._rewire(call, self._unclaimed())
            needs.add("copies")

        # The usual run needs only mappings, and is spared this ballot.
        if needs - {"mappings"}:
            with call.all_or_raise():
                self._compile(run)

    def _start_over(self, call: Collective, run: RunTensors) -> None:
        self.drop()
        topology = self._find_topology(call, run.work, run.transform, run.accelerators)
        self._topology = topology
        self._stream_bytes = int(topology.streams[0].sizes_bytes.sum())
        self.scratch = Scratch(run.codec.scratch_bytes(self._scratch_bytes))
        self._topology_key = _topology_key(run)

    def _find_topology(
        self,
        call: Collective,
        work: RankWork,
        transform: Transform,
        accelerators: Sequence[torch.device],
    ) -> Topology:
        nodes = self._plan.nodes
        node = int(nodes[call.rank]) if call.rank < len(nodes) else 0
        return topology_of(
            call,
            work,
            transform,
            accelerators,
            node,
            self._option,
            self._avoided,
            has_nccl=self._why_no_nccl is None,
        )

    def _claim_links(self, call: Collective, run: RunTensors, *, renew: bool) -> bool:
        """Collective. Let each direct transport claim links. Returns whether any have changed."""
        have_changed = False
        for position, kind in enumerate(direct_transports()):
            is_new = position == len(self._direct)
            if is_new:
                self._direct.append(kind(self._unclaimed(), run, keeps_mapped=self._keep_mapped))
            if self._direct[position].claim(call, run, renew=renew or is_new):
                have_changed = True
                # Those after it were made for the links that it left before.
                self._close_direct(first=position + 1)
        return have_changed

    def _unclaimed(self) -> Topology:
        """The topology of the links that no direct transport has claimed."""
        assert self._topology is not None
        return self._direct[-1].remaining() if self._direct else self._topology

    def _rewire(self, call: Collective, topology: Topology) -> None:
        """Collective. Open the staged links again, and keep the program if it fits them."""
        self._unwire()
        self._wiring = wire(call, topology, self._option, self._staging_bytes)
        self.takes_nccl = self._wiring.takes(NCCL)
        if self._program and self._wiring.signature == self._wiring_signature:
            self._program.staging = self._wiring.staging
        else:
            self._program = None
            self._wiring_signature = self._wiring.signature

    def _compile(self, run: RunTensors) -> None:
        assert self._topology is not None
        assert self._wiring is not None
        if self._program is None or self._program.signature != run.signature:
            self._program = Program(run.work, self._wiring.staging, self.scratch, run)
        setbacks = []
        for direct in self._direct:
            direct.compile(run, self._program.encoder)
            setbacks += direct.setbacks
            direct.setbacks.clear()
        has_gpus = any(location.on_gpu for location in self._topology.locations)
        if self._why_no_nccl and has_gpus and self._wiring.takes(GLOO):
            setbacks.append(self._why_no_nccl)
        self._warn_once([*setbacks, *self._wiring.setbacks])

    def _warn_once(self, setbacks: Sequence[str]) -> None:
        if setbacks and not self._has_warned:
            self._has_warned = True
            warn(f"{setbacks[0]}; some links take a slower route", RuntimeWarning)

    def start_nccl(
        self, call: Collective, work: RankWork, accelerators: Sequence[torch.device]
    ) -> None:
        """Collective. Try the links that will take NCCL, and free their staging again.

        The session keeps the communicator, or remembers that it could not be started.
        """
        topology = self._find_topology(call, work, CAST, accelerators)
        wiring = wire(call, topology.only_by(NCCL), self._option, self._staging_bytes)
        wiring.close()
        with call.all_or_raise():
            self._warn_once(wiring.setbacks)

    def give_up_nccl(self, reason: str) -> None:
        """Not collective. From the next run on, this rank's links take gloo in NCCL's place."""
        if self._why_no_nccl is None:
            self._why_no_nccl = reason
            self.drop()

    def resize_staging(self, staging_bytes: int) -> None:
        """Not collective. Give the next run's buffers that much. The scratch stays as it is."""
        if staging_bytes != self._staging_bytes:
            self._staging_bytes = staging_bytes
            self.free_staging()

    # Running.

    def move(self, call: Collective, run: RunTensors) -> None:
        """Run the rounds, and return when this rank's copies have finished."""
        assert self._program is not None
        try:
            drive(rounds(self._program, self._transports, run))
        except BaseException:
            # Staging and mappings are about to be freed, and no copy may outlive them.
            with suppress(RankError):
                wait_for_streams(run.accelerators, call.timeout)
            raise
        wait_for_streams(run.accelerators, call.timeout)
        if not self._keep_mapped:
            self.unmap()

    def compare_ends(self, call: Collective, run: RunTensors) -> list[Mismatch]:
        assert self._program is not None
        return compare_ends(call, run, self._plan.source, self._program.encoder)

    def avoid(self, mismatches: Sequence[Mismatch], run: RunTensors, undo: ExitStack) -> bool:
        """Give up whatever brought this rank's wrong values. Returns whether a slower way is left.

        Both ends of a link decide alike. Closing `undo` takes the decisions back.
        """
        rank = run.work.rank
        has_slower_way = False
        undo.callback(self.drop)
        for sender, receiver, text in mismatches:
            if rank not in (sender, receiver):
                continue
            peer = sender if rank == receiver else receiver
            route = self._route_to_give_up(peer, rank, is_inbound=rank == receiver)
            if route is not None:
                self._avoided.add((peer, route))
                undo.callback(self._avoided.discard, (peer, route))
                message = f"by {route.name}, {text}, so it was sent again by a slower route"
                warn(message, RuntimeWarning)
                has_slower_way = True
                continue
            # With no route to blame, only the copies themselves are left.
            for device in run.accelerators:
                restore = disable_kernels(device)
                if restore:
                    undo.callback(restore)
                    warn(f"{text}, so it was copied again without pydist's kernels", RuntimeWarning)
                    has_slower_way = True
        return has_slower_way

    def _route_to_give_up(self, peer: int, rank: int, *, is_inbound: bool) -> Route | None:
        """The route of one direction of a link, unless the copy is local or the route its last."""
        assert self._wiring is not None
        if peer == rank:
            return None
        route = next(
            transport.route
            for transport in self._transports
            if transport.carries(peer, is_inbound=is_inbound)
        )
        is_last = route.is_staged and peer in self._wiring.on_last_route
        return None if is_last else route

    # Freeing. None of this is collective.

    def drop(self) -> None:
        """Free everything, so that the next run starts over."""
        self._unwire()
        self._close_direct()
        self._topology = None
        self._program = None
        self.scratch = Scratch(self._scratch_bytes)

    def free_staging(self) -> None:
        """Free the buffers and the scratch. Compiled copies stay, unless they use scratch."""
        if self._wiring and self._wiring.transports:
            self._unwire()
        if self.scratch.nbytes:
            self.scratch = self.scratch.afresh()
            self._program = None
            for direct in self._direct:
                direct.forget_copies()

    def unmap(self) -> None:
        """Close the mappings of peers' tensors."""
        for direct in self._direct:
            direct.unmap()

    def _close_direct(self, first: int = 0) -> None:
        for direct in self._direct[first:]:
            direct.close()
        del self._direct[first:]

    def _unwire(self) -> None:
        if self._wiring:
            self._wiring.close()
        if self._program:
            self._program.staging = ()
        self._wiring = None

    # For the report.

    @property
    def _transports(self) -> list[Transport]:
        staged = self._wiring.transports if self._wiring else ()
        return [*self._direct, *staged]

    @property
    def staging_bytes(self) -> int:
        buffer_bytes = self._wiring.nbytes if self._wiring else 0
        return buffer_bytes + self.scratch.nbytes

    @property
    def message_count(self) -> int:
        return self._program.message_count if self._program else 0

    def routes(self, *, shared: bool | None = None) -> dict[int, str]:
        """The name of the route to each peer, or of both if the two directions differ.

        `shared` picks the routes that send no message, or the others.
        """
        names: dict[int, list[str]] = {}
        for transport in self._transports:
            if shared is None or shared == transport.route.is_shared:
                for peer in transport.peers:
                    names.setdefault(peer, []).append(transport.route.name)
        return {peer: " and ".join(names[peer]) for peer in sorted(names)}
