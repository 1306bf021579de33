"""Votes between ranks of one host, which pass through shared memory and not through a socket.

In each exchange of a ballot, a rank writes to one peer and reads from another. It writes in its own
segment, where each exchange has two slots that ballots use in turn. Two are enough: a rank that has
finished one ballot knows that all have read the one before.

A slot holds a length and then the text. A length of 0 says that the text comes by socket. The
segment's counter "packed" counts the slots written, and "unpacked" the ballots finished.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist.core.job.messages import partners
from pydist.shell.identity import host_identity
from pydist.shell.segment import Segment, SegmentAddress

SLOT_BYTES = 16 << 10
_LENGTH_BYTES = 8

_ExchangeBySocket: TypeAlias = Callable[
    [Mapping[int, object], Iterable[int], Any], Mapping[int, Any]
]
"""The type of `Collective.exchange`."""


class Mailbox:
    """One rank's shared memory for votes, and its views of the segments that it reads.

    Making one is collective. Pairs of ranks that cannot share memory are left to their socket.
    """

    def __init__(self, rank: int, size: int, by_socket: _ExchangeBySocket) -> None:
        pairs = partners(rank, size)
        self._readers = [reader for reader, _ in pairs]
        """For each exchange, the peer that reads this rank's votes."""
        self._writers = [writer for _, writer in pairs]
        """For each exchange, the peer whose votes this rank reads."""
        self._finished_ballots = 0

        self._own_segment: Segment | None = None
        with suppress(OSError):
            self._own_segment = Segment.create(2 * len(pairs) * SLOT_BYTES)
        self._peer_segments = self._open_peer_segments(by_socket)

        replies = {peer: peer in self._peer_segments for peer in self._writers}
        has_opened = by_socket(replies, self._readers, bool)
        self._mapped_by = {peer for peer in has_opened if has_opened[peer]}

    def _open_peer_segments(self, by_socket: _ExchangeBySocket) -> dict[int, Segment]:
        """Tell the readers where this rank's segment is, and open those of the writers."""
        host = host_identity()
        own_address = self._own_segment.address if self._own_segment else None
        sends = dict.fromkeys(self._readers, (host, own_address))
        offers = by_socket(sends, self._writers, tuple[str, SegmentAddress | None])
        segments = {}
        for peer, (peer_host, address) in offers.items():
            if address and peer_host == host:
                with suppress(OSError):
                    segments[peer] = Segment.open(address)
        return segments

    def post(self, exchange: int, text: bytes) -> bool:
        """Leave the text for an exchange's reader. Returns False if it must go by socket."""
        if self._own_segment is None or self._readers[exchange] not in self._mapped_by:
            return False
        fits = len(text) <= SLOT_BYTES - _LENGTH_BYTES
        payload = text if fits else b""
        data = len(payload).to_bytes(_LENGTH_BYTES, "little") + payload
        self._slot(self._own_segment, exchange)[: len(data)] = np.frombuffer(data, np.uint8)
        self._own_segment.publish("packed", self._slots_written_by(exchange))
        return fits

    def fetch(self, exchange: int, timeout: timedelta) -> bytes:
        """Wait for the text of an exchange's writer. It is empty if the text comes by socket."""
        writer = self._writers[exchange]
        segment = self._peer_segments.get(writer)
        if segment is None:
            return b""
        segment.wait("packed", self._slots_written_by(exchange), writer, timeout)
        # A vote outlasts a rank that has since died, or has given up waiting for this one.
        segment.require("unpacked", self._finished_ballots + 1, writer)
        slot = self._slot(segment, exchange)
        length = int.from_bytes(slot[:_LENGTH_BYTES].data, "little")
        return slot[_LENGTH_BYTES:][:length].tobytes()

    def end_ballot(self) -> None:
        """Say that this rank has every vote, so that its own still counts if it now leaves."""
        self._finished_ballots += 1
        if self._own_segment:
            self._own_segment.publish("unpacked", self._finished_ballots)

    def close(self) -> None:
        """Give the segments up, which ends the wait of any peer that reads this rank's."""
        if self._own_segment:
            self._own_segment.close()
        for segment in self._peer_segments.values():
            segment.close()

    def _slot(self, segment: Segment, exchange: int) -> NDArray[np.uint8]:
        """The slot that the present ballot uses for an exchange."""
        start = (2 * exchange + self._finished_ballots % 2) * SLOT_BYTES
        return segment.contents[start : start + SLOT_BYTES]

    def _slots_written_by(self, exchange: int) -> int:
        """The counter "packed", once this exchange of the present ballot has been posted."""
        return self._finished_ballots * len(self._readers) + exchange + 1
