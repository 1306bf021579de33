"""Votes between ranks of one host, which pass through shared memory and not through a socket.

A rank writes in its own segment. Each step of a ballot has two slots there, which ballots use in
turn: a rank that has finished one ballot knows that all have read the one before.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pydist.core.job.ballot import partners
from pydist.shell.identity import host_identity
from pydist.shell.segment import Address, Segment

SLOT_BYTES = 16 << 10
_LENGTH_BYTES = 8

_Exchange: TypeAlias = Callable[[Mapping[int, object], Iterable[int], Any], Mapping[int, Any]]


class Mailbox:
    def __init__(self, rank: int, size: int, exchange: _Exchange) -> None:
        """Collective. Pairs that cannot share memory are left to their socket."""
        self._steps, self._ballots = partners(rank, size), 0
        self._own: Segment | None = None
        self._theirs: dict[int, Segment] = {}
        readers, writers = zip(*self._steps, strict=True)
        with suppress(OSError):
            self._own = Segment.create(2 * len(self._steps) * SLOT_BYTES)
        offer = (host := host_identity()), self._own and self._own.address
        offers = exchange(dict.fromkeys(readers, offer), writers, tuple[str, Address | None])
        for peer, (its_host, address) in offers.items():
            with suppress(OSError):
                if address and its_host == host:
                    self._theirs[peer] = Segment.open(address)
        answers = exchange({peer: peer in self._theirs for peer in writers}, readers, bool)
        self._readers = {peer for peer, has_opened in answers.items() if has_opened}

    def _slot(self, segment: Segment, step: int) -> NDArray[np.uint8]:
        return segment.contents[(2 * step + self._ballots % 2) * SLOT_BYTES :][:SLOT_BYTES]

    def _number(self, step: int) -> int:
        return self._ballots * len(self._steps) + step + 1

    def post(self, step: int, text: bytes) -> bool:
        """Returns whether the reader will find the text here."""
        if self._own is None or self._steps[step][0] not in self._readers:
            return False
        fits = len(text) <= SLOT_BYTES - _LENGTH_BYTES
        data = (len(text) * fits).to_bytes(_LENGTH_BYTES, "little") + text * fits
        self._slot(self._own, step)[: len(data)] = np.frombuffer(data, np.uint8)
        self._own.publish("packed", self._number(step))
        return fits

    def fetch(self, step: int, timeout: timedelta) -> bytes:
        """Empty if the text comes by socket."""
        if (segment := self._theirs.get(writer := self._steps[step][1])) is None:
            return b""
        segment.wait("packed", self._number(step), writer, timeout)
        # A vote outlasts a rank that has since died, or has given up waiting for this one.
        segment.require("unpacked", self._ballots + 1, writer)
        slot = self._slot(segment, step)
        length = int.from_bytes(slot[:_LENGTH_BYTES].data, "little")
        return slot[_LENGTH_BYTES:][:length].tobytes()

    def end_ballot(self) -> None:
        self._ballots += 1
        if self._own:
            self._own.publish("unpacked", self._ballots)

    def close(self) -> None:
        for segment in filter(None, [self._own, *self._theirs.values()]):
            segment.close()
