"""Finds the rank at the root of a failure, from the notes that ranks leave as they give up."""

from collections.abc import Callable
from typing import NamedTuple


class Note(NamedTuple):
    reason: str
    waited_for: int | None = None
    """None: the fault was this rank's own."""
    timed_out: bool = False


class Lost(Exception):
    """A peer's connection has closed, or it has not answered. `collective` makes it a RankError."""

    def __init__(self, peer: int, reason: str, *, timed_out: bool) -> None:
        self.note = Note(reason, peer, timed_out)


class Verdict(NamedTuple):
    ranks: tuple[int, ...]
    reason: str
    is_dead: bool = False


def blame(rank: int, own: Note, note_of: Callable[[int], Note | None]) -> Verdict:
    """Follow who waited for whom. A rank that left no note has died, or is still stalled."""
    notes = {rank: (note := own)}
    while (peer := note.waited_for) is not None and peer not in notes:
        if (theirs := note_of(peer)) is None:
            fate = "did not answer in time" if note.timed_out else "died or left"
            return Verdict((peer,), f"rank {peer} {fate} ({note.reason})", not note.timed_out)
        rank, notes[peer], note = peer, theirs, theirs
    if peer is None:
        return Verdict((rank,), f"rank {rank} failed: {note.reason}")
    # A circle: a stalled rank has woken to find that the others gave it up.
    late = {n.waited_for for n in notes.values() if n.timed_out and n.waited_for is not None}
    ranks = tuple(r for r in sorted(late) if not notes[r].timed_out)
    return Verdict(ranks, f"rank {ranks[0] if ranks else peer} did not answer in time")
