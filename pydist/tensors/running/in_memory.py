"""A carrier between ranks that all live in this process."""

from collections import defaultdict, deque
from collections.abc import Collection

from torch import Tensor

from pydist.tensors.running.carrier import Carrier, Messages, Wait


class Wire:
    """One direction of a link. It reads a message as late as a real transport may."""

    def __init__(self) -> None:
        self.sends: deque[Tensor] = deque()
        self.receives: deque[Tensor] = deque()
        self.delivered = 0

    def deliver(self, count: int) -> bool:
        """Whether `count` messages have now crossed."""
        while self.delivered < count and self.sends and self.receives:
            sent, received = self.sends.popleft(), self.receives.popleft()
            assert len(sent) == len(received), "the two ends cut a stream differently"
            received.copy_(sent)
            self.delivered += 1
        return self.delivered >= count


class InMemory(Carrier):
    def __init__(
        self, rank: int, peers: Collection[int], wires: defaultdict[tuple[int, int], Wire]
    ) -> None:
        """All ranks share `wires`, which is keyed by sender and receiver."""
        self.peers, self._rank, self._wires = peers, rank, wires
        self._due: defaultdict[int, dict[Wire, int]] = defaultdict(dict)

    def _post(self, round_: int, wire: Wire, queue: deque[Tensor], message: Tensor) -> None:
        queue.append(message)
        self._due[round_][wire] = wire.delivered + len(queue)

    def expect(self, round_: int, receives: Messages) -> None:
        for peer, message in receives:
            wire = self._wires[peer, self._rank]
            self._post(round_, wire, wire.receives, message)

    def send(self, round_: int, sends: Messages) -> None:
        for peer, message in sends:
            wire = self._wires[self._rank, peer]
            self._post(round_, wire, wire.sends, message)

    def arrival(self, round_: int) -> Wait:
        due = self._due.pop(round_, {})
        return lambda: all(wire.deliver(count) for wire, count in due.items())
