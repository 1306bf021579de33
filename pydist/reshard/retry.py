"""Writes a run's destination, and retries by slower ways for as long as the two ends differ.

Patches give way to a dense run, a route to the link's next one, and pydist's kernels to torch's
copies. A way that was given up stays so only if the retry then succeeds.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from pydist._warnings import collecting_warnings, warn
from pydist.core.layouts.index import LayoutIndex
from pydist.reshard.codecs.codec import RunTensors
from pydist.reshard.connections import Connections
from pydist.reshard.verification import Mismatch, compare_ends
from pydist.shell.collective import Collective


class _WriteOutcome(NamedTuple):
    """What went wrong in one attempt, on any rank. All ranks have the same."""

    changes: list[str]
    """What callers have done to their tensors during the run. No retry can make up for that."""
    mismatches: list[Mismatch]


def _agree_on_outcome(
    call: Collective, run: RunTensors, mismatches: list[Mismatch]
) -> _WriteOutcome:
    """Collective. This is also how each rank learns that all the others have finished."""
    with call.all_or_raise() as ballot:
        change = run.change()
        if change:
            ballot.vote("change", f"on rank {call.rank}, {change}")
        if mismatches:
            ballot.vote("mismatches", mismatches)
    all_mismatches = []
    for reported in ballot.values("mismatches", list[Mismatch]):
        all_mismatches += reported
    return _WriteOutcome(ballot.values("change", str), all_mismatches)


def write_staged(
    call: Collective, run: RunTensors, src: LayoutIndex, compare: bool
) -> list[str] | None:
    """Collective. Write what is staged. Returns the faults, or None if a dense run must follow."""
    staged = run.codec.write_staged(call, run)
    if staged is None:
        return None
    with call.abort_on_error():
        mismatches = compare_ends(call, staged.run, src, staged.encoder) if compare else []
    changes, mismatches = _agree_on_outcome(call, run, mismatches)
    if mismatches and not changes:
        warn(f"after a patch, {mismatches[0].text}, so all was sent again", RuntimeWarning)
        return None
    return changes


def _write_dense_once(
    call: Collective, connections: Connections, run: RunTensors, compare: bool
) -> _WriteOutcome:
    with call.abort_on_error():
        connections.move(call, run)
        mismatches = connections.compare_ends(call, run) if compare else []
    return _agree_on_outcome(call, run, mismatches)


def write_dense(
    call: Collective,
    connections: Connections,
    run: RunTensors,
    compare: bool,
    *,
    may_retry: bool,
) -> list[str]:
    """Collective. Send everything. Returns when all have finished, with the faults that remain."""
    changes, mismatches = _write_dense_once(call, connections, run, compare)
    if changes or not mismatches:
        return changes

    # If no way gives the right values, the fault lies elsewhere. Then the early return undoes all
    # that was given up, and drops the warnings about it.
    with collecting_warnings() as held_warnings, ExitStack() as undo:
        while mismatches and not changes:
            has_slower_way = may_retry and connections.avoid(mismatches, run, undo)
            if not any(call.gather(has_slower_way, bool)):
                return [f"verify: {mismatches[0].text}"]
            run = replace(run)  # Whatever the codec derived may be wrong too.
            connections.prepare(call, {"everything"}, run)
            changes, mismatches = _write_dense_once(call, connections, run, compare)
        undo.pop_all()
    for message, category in held_warnings.items():
        warn(message, category)
    return changes
