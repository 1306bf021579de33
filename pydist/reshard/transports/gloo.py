"""Messages over gloo, through host memory. This route serves any pair of ranks."""

from collections.abc import Callable
from functools import partial

import torch

from pydist.copy.memory import CPU
from pydist.core.planning.routing import GLOO
from pydist.reshard.executor.rounds import PeerMessages, Wait
from pydist.reshard.transports.transport import StagedLinks, StagedTransport
from pydist.shell.collective import Collective, PendingMessages


class Gloo(StagedTransport):
    """Posts each round's messages on the gloo connections that pydist keeps for the group."""

    route = GLOO
    carries_host_messages = True

    def __init__(self, call: Collective, links: StagedLinks, device: torch.device) -> None:
        super().__init__(call, links, CPU)
        self._pending: dict[int, PendingMessages] = {}
        """The sends and receives that are under way, by round."""

    @classmethod
    def post_host_messages(
        cls, call: Collective, sends: PeerMessages, receives: PeerMessages
    ) -> Callable[[], None]:
        pending = call.post(receives, send=False) + call.post(sends, send=True)
        return partial(call.wait, pending)

    def expect(self, round_: int, receives: PeerMessages) -> None:
        self._pending[round_] = self.call.post(receives, send=False)

    def send(self, round_: int, sends: PeerMessages) -> None:
        self._pending[round_] += self.call.post(sends, send=True)

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self.call.wait(self._pending.pop(round_))
            return True

        return wait
