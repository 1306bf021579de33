"""Runs a program's rounds over its wiring. One round is under way while the next is packed."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from pydist.core.geometry.partition import ceil_div
from pydist.core.planning.routing import SHARED_ROUTES, Route
from pydist.shell.group.channel import Channel, Pending
from pydist.shell.group.devices import synchronize
from pydist.shell.sync.wiring import Wiring
from pydist.shell.transports.segment import Counter
from pydist.tensors.running.program import Call, Program

Messages = Sequence[tuple[int, Tensor]]


def post_batch(group: ProcessGroup, sends: Messages, receives: Messages) -> list[Work]:
    """One round on the device backend. NCCL deadlocks unless it is one batch, and refuses none."""
    if not sends and not receives:
        return []
    device = (sends or receives)[0][1].device
    batched = group._get_backend(device).supports_coalescing
    if batched:
        group._start_coalescing(device)
    works = [group.recv([tensor], peer, 0) for peer, tensor in receives]
    works += [group.send([tensor], peer, 0) for peer, tensor in sends]
    return [group._end_coalescing(device)] if batched else works


class Transfer:
    def __init__(self, channel: Channel, wiring: Wiring, timeout: timedelta) -> None:
        self.wiring = wiring
        self._channel, self._timeout = channel, timeout
        self._earlier_rounds = 0
        # For each direction: the shared peers, and the number of rounds that each has data in.
        self._shared = [
            [
                (peer, ceil_div(size, quota))
                for peer, size, quota in zip(
                    streams.peers, streams.sizes_bytes, wiring.pace.quotas(streams), strict=True
                )
                if wiring.routes[peer] in SHARED_ROUTES
            ]
            for streams in (lanes.streams for lanes in wiring.lanes)
        ]

    def run(self, program: Program, call: Call) -> int:
        """Move everything, and return the number of messages sent."""
        rounds, messages = self.wiring.pace.rounds, 0
        program.begin(call)
        under_way: tuple[Pending, list[Work]] = [], []
        for round_ in range(rounds + 1):
            earlier = under_way
            if round_ < rounds:
                sends = program.sends(round_, call)
                under_way = self._start(program, call, round_, sends)
                messages += len(sends)
                program.keep(round_, call)
            if round_ > 0:
                self._finish(program, call, round_ - 1, *earlier)
        program.end(call)
        self._earlier_rounds += rounds
        for device in {*call.src.memory.devices, *call.dst.memory.devices}:
            synchronize(device)
        return messages

    def _on(self, route: Route, messages: Messages) -> Messages:
        return [message for message in messages if self.wiring.routes[message[0]] == route]

    def _start(
        self, program: Program, call: Call, round_: int, sends: Messages
    ) -> tuple[Pending, list[Work]]:
        receives = program.receives(round_, call)
        pending = self._channel.post(self._on("host p2p", receives), send=False)
        if round_ >= 2:
            # This round's slot is the one that the round before last used.
            self._await(self._shared[0], round_, "unpacked", round_ - 2)
        program.pack(round_, call)
        self._announce("packed", round_)
        pending += self._channel.post(self._on("host p2p", sends), send=True)
        on_device = self._on("device p2p", sends), self._on("device p2p", receives)
        group = self._channel.group
        return pending, post_batch(group, *on_device) if group else []

    def _finish(
        self, program: Program, call: Call, round_: int, pending: Pending, works: list[Work]
    ) -> None:
        self._channel.wait(pending)
        for work in works:
            work.wait()
        self._await(self._shared[1], round_, "packed", round_)
        program.unpack(round_, call)
        self._announce("unpacked", round_)

    def _await(self, peers: list[tuple[int, int]], now: int, counter: Counter, round_: int) -> None:
        """Wait until the peers whose streams are still going `now` have done `round_`."""
        for peer, rounds in peers:
            if now < rounds:
                value = self._earlier_rounds + round_ + 1
                self.wiring.segments[peer].wait(counter, value, peer, self._timeout)

    def _announce(self, counter: Counter, round_: int) -> None:
        if any(self._shared):
            if "cuda ipc" in self.wiring.routes.values():
                torch.cuda.current_stream(self.wiring.device).synchronize()
            own = self.wiring.segments[self._channel.rank]
            own.publish(counter, self._earlier_rounds + round_ + 1)
