"""Some of a leg's patches as they travel: their maker, an entry for each page, and the bytes."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydist.core.errors import PydistError

_HEAD, _ENTRY = struct.Struct("<II"), struct.Struct("<QI")
_WHOLE = 0xFFFF_FFFF


class Entry(NamedTuple):
    digest: int
    """Of the new page."""
    patch: bytes | None
    """None where it would not pay."""


class Parcel(NamedTuple):
    origin: int
    leg: int
    """By the origin's numbers."""
    entries: list[Entry]

    def chunks(self) -> Iterator[bytes]:
        yield _HEAD.pack(self.origin, self.leg)
        for digest, patch in self.entries:
            yield _ENTRY.pack(digest, _WHOLE if patch is None else len(patch))
            yield patch or b""


def most_bytes(pages: int, page_bytes: int) -> int:
    return pages * (_HEAD.size + _ENTRY.size + page_bytes)


def parcels_in(message: memoryview, pages: Sequence[int]) -> Iterator[Parcel]:
    """`pages` has the number that each should have."""
    at = 0
    try:
        for count in pages:
            (origin, leg), at = _HEAD.unpack_from(message, at), at + _HEAD.size
            parcel = Parcel(origin, leg, [])
            for _ in range(count):
                (digest, size), at = _ENTRY.unpack_from(message, at), at + _ENTRY.size
                patch = None if size == _WHOLE else bytes(message[at : at + size])
                parcel.entries.append(Entry(digest, patch))
                at += len(patch or b"")
            yield parcel
    except struct.error:
        raise PydistError("a message of patches is cut short") from None
