"""What the round loop asks of anything that carries lanes' bytes between ranks."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from torch import Tensor

from pydist.reshard.codecs.run_tensors import RunTensors

Messages: TypeAlias = Sequence[tuple[int, Tensor]]
"""Peers, and contiguous bytes."""
Wait: TypeAlias = Callable[[], bool]
"""Returns whether the wait is over. One for another process blocks until it is, or raises."""


def at_once() -> bool:
    return True


class Carrier:
    """Serves the links to `peers`. Each round makes these calls in this order, and a carrier
    overrides those that it needs. Round n + 1 is sent before round n arrives.
    """

    peers: Collection[int]

    def begin(self, run: RunTensors) -> None:
        """Once, before the first round."""

    def expect(self, round_: int, receives: Messages) -> None:
        """These messages will come."""

    def slot_free(self, round_: int) -> Wait:
        """Until the outbound slots, last used two rounds ago, may be written."""
        return at_once

    def send(self, round_: int, sends: Messages) -> None:
        """The outbound slots are full."""

    def arrival(self, round_: int) -> Wait:
        """Until the round's inbound bytes are here, and its outbound messages have left."""
        return at_once

    def release(self, round_: int) -> None:
        """The inbound slots have been read."""
