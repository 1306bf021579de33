"""The table of transports, and the choice among them for host messages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from pydist.core.planning.routing import GLOO, Route
from pydist.reshard.executor.rounds import PeerMessages
from pydist.reshard.transports.cuda_ipc import CudaIpc
from pydist.reshard.transports.direct_read import DirectRead
from pydist.reshard.transports.gloo import Gloo
from pydist.reshard.transports.nccl import Nccl
from pydist.reshard.transports.shared_memory import SharedMemory
from pydist.reshard.transports.transport import DirectTransport, StagedTransport, Transport
from pydist.shell.collective import Collective

_KINDS: tuple[type[Transport], ...] = (DirectRead, SharedMemory, CudaIpc, Gloo, Nccl)
TRANSPORTS: dict[Route, type[Transport]] = {kind.route: kind for kind in _KINDS}


def direct_transports() -> list[type[DirectTransport]]:
    """The direct transports, in the order in which they claim their links."""
    return [kind for kind in TRANSPORTS.values() if issubclass(kind, DirectTransport)]


def staged_transports() -> dict[Route, type[StagedTransport]]:
    return {route: kind for route, kind in TRANSPORTS.items() if issubclass(kind, StagedTransport)}


class LinkCourier:
    """A `Courier` that sends to each peer by the first of their routes that takes host messages.

    Where there is none, or the two ranks have no link, it takes gloo, which every group has.
    """

    def __init__(self, choices: Mapping[int, Sequence[Route]]) -> None:
        """`choices` has the routes to each peer. The two ends of a link must have the same."""
        self._choices = choices

    def route_to(self, peer: int) -> Route:
        for route in self._choices.get(peer, ()):
            if TRANSPORTS[route].carries_host_messages:
                return route
        return GLOO

    def _by_route(self, messages: PeerMessages) -> defaultdict[Route, list[tuple[int, Tensor]]]:
        by_route = defaultdict(list)
        for peer, data in messages:
            by_route[self.route_to(peer)].append((peer, data))
        return by_route

    def post(
        self, call: Collective, sends: PeerMessages, receives: PeerMessages
    ) -> Callable[[], None]:
        sends_by_route = self._by_route(sends)
        receives_by_route = self._by_route(receives)
        waits = [
            kind.post_host_messages(call, sends_by_route[route], receives_by_route[route])
            for route, kind in TRANSPORTS.items()
            if route in sends_by_route or route in receives_by_route
        ]

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return wait_for_all
