"""Messages over gloo, through host memory. It serves any pair of ranks."""

import torch

from pydist.copy.memory import CPU
from pydist.core.planning.routing import GLOO
from pydist.reshard.executor.carrier import Messages, Wait
from pydist.reshard.transports.transport import Links, Transport
from pydist.shell.channel import Collective, Pending


class Gloo(Transport):
    route = GLOO

    def __init__(self, channel: Collective, links: Links, device: torch.device) -> None:
        super().__init__(channel, links, CPU)
        self._pending: dict[int, Pending] = {}

    def expect(self, round_: int, receives: Messages) -> None:
        self._pending[round_] = self.channel.post(receives, send=False)

    def send(self, round_: int, sends: Messages) -> None:
        self._pending[round_] += self.channel.post(sends, send=True)

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            self.channel.wait(self._pending.pop(round_))
            return True

        return wait
