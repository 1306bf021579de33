"""Messages from device to device, over the group's device backend: NCCL or its like."""

import torch
from torch.distributed import ProcessGroup, Work

from pydist.core.planning.routing import NCCL
from pydist.shell.group.channel import Channel
from pydist.shell.group.groups import device_group
from pydist.shell.transports.transport import Links, Transport
from pydist.tensors.running.carrier import Messages, Wait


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


class Nccl(Transport):
    route = NCCL

    def __init__(self, channel: Channel, links: Links, device: torch.device) -> None:
        super().__init__(channel, links, device)
        self._receives: Messages = ()
        self._works: dict[int, list[Work]] = {}

    @classmethod
    def start(cls, channel: Channel, device: torch.device) -> None:
        # NCCL wants every rank in a group's first call, and ranks with no links make no other.
        assert channel.group is not None
        device_group(channel.group, device).allreduce([torch.zeros(1, device=device)]).wait()

    def expect(self, round_: int, receives: Messages) -> None:
        self._receives = receives

    def send(self, round_: int, sends: Messages) -> None:
        assert self.channel.group is not None
        group = device_group(self.channel.group, self.device)
        self._works[round_] = post_batch(group, sends, self._receives)
        self._receives = ()

    def arrival(self, round_: int) -> Wait:
        def wait() -> bool:
            for work in self._works.pop(round_):
                work.wait()
            return True

        return wait
