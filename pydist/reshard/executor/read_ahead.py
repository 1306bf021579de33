"""Fetches a paged source round by round, a little ahead of the copies that read it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from pydist.copy.paging import Pager, covered_bytes
from pydist.core.geometry.views import Ints
from pydist.reshard.executor.rounds import Carrier, PeerMessages

ROUND_BYTES = 16 << 20
"""How much of a paged source one round reads."""
WINDOW_BYTES = 64 << 20
"""How much is held at a time, give or take a round."""
_THREADS = 8


class ReadAhead(Carrier):
    """A carrier with no peers, which brings each round's source bytes and frees them after it.

    Args:
        pager: The source's.
        spans: The addresses that each round reads.
    """

    peers = ()

    def __init__(self, pager: Pager, spans: Sequence[Ints]) -> None:
        self._pager = pager
        self._spans = spans
        self._sizes_bytes = [covered_bytes(round_spans) for round_spans in spans]
        self._pool = ThreadPoolExecutor(_THREADS)
        self._requests: dict[int, list[Future[None]]] = {}
        """The requests of each round that is held."""
        self._next_round = 0

    def expect(self, round_: int, receives: PeerMessages) -> None:
        """Wait for a round's bytes. The round before has been copied by now."""
        # This round is held before the last is released, so that what they share stays.
        self._request_up_to(round_)
        if round_ - 1 in self._requests:
            self._release(round_ - 1)
        while self._next_round < len(self._spans) and self._held_bytes() < WINDOW_BYTES:
            self._request_up_to(self._next_round)
        for request in self._requests[round_]:
            request.result()

    def _held_bytes(self) -> int:
        return sum(self._sizes_bytes[round_] for round_ in self._requests)

    def _request_up_to(self, last_round: int) -> None:
        for round_ in range(self._next_round, last_round + 1):
            requests = self._pager.requests_for(self._spans[round_])
            self._requests[round_] = [self._pool.submit(request) for request in requests]
            self._next_round = round_ + 1

    def _release(self, round_: int) -> None:
        del self._requests[round_]
        self._pager.release(self._spans[round_])

    def close(self) -> None:
        """Drop the requests that have not begun, and free all that is held."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        for round_ in list(self._requests):
            self._release(round_)
