"""Moves a run's bytes, and again by slower ways for as long as the two ends differ."""

from contextlib import ExitStack
from dataclasses import replace

from pydist._warnings import collecting_warnings, warn
from pydist.core.layouts.index import LayoutIndex
from pydist.reshard.codecs.delta import Patching
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.connections import Paths
from pydist.reshard.verification import Mismatch, compare_ends
from pydist.shell.channel import Collective


def _move_once(
    channel: Collective, paths: Paths, run: RunTensors, compare: bool
) -> tuple[list[str], list[Mismatch]]:
    with channel.abort_on_error():
        paths.move(channel, run)
        mismatches = paths.compare_ends(channel, run) if compare else []
    return _outcome(channel, run, mismatches)


def _outcome(
    channel: Collective, run: RunTensors, mismatches: list[Mismatch]
) -> tuple[list[str], list[Mismatch]]:
    """What any rank's caller has done to its tensors meanwhile, and where the ends differ."""
    with channel.all_or_raise() as ballot:
        if change := run.change():
            ballot.vote("change", f"on rank {channel.rank}, {change}")
        if mismatches:
            ballot.vote("mismatches", mismatches)
    found = ballot.values("mismatches", list[Mismatch])
    return ballot.values("change", str), [each for its in found for each in its]


def patch(
    channel: Collective, patching: Patching, run: RunTensors, src: LayoutIndex, compare: bool
) -> list[str] | None:
    """As `move`, with staged patches. None if a dense run must follow."""
    if (staged := patching.apply(channel, run)) is None:
        return None
    with channel.abort_on_error():
        mismatches = compare_ends(channel, staged, src, patching.encoding) if compare else []
    changes, mismatches = _outcome(channel, run, mismatches)
    if mismatches and not changes:
        warn(f"after a patch, {mismatches[0].text}, so all was sent again", RuntimeWarning)
        return None
    return changes


def move(
    channel: Collective, paths: Paths, run: RunTensors, compare: bool, *, may_mend: bool
) -> list[str]:
    """Collective. Returns when every rank has finished, with what is wrong and cannot be mended."""
    changes, mismatches = _move_once(channel, paths, run, compare)
    if changes or not mismatches:
        return changes
    # If no way is right, the fault lies elsewhere, and none stays blamed.
    with collecting_warnings() as told, ExitStack() as undo:
        while mismatches and not changes:
            if not any(channel.gather(may_mend and paths.avoid(mismatches, run, undo), bool)):
                return [f"verify: {mismatches[0].text}"]
            paths.prepare(channel, {"everything"}, run := replace(run))
            changes, mismatches = _move_once(channel, paths, run, compare)
        undo.pop_all()
    for message, category in told.items():
        warn(message, category)
    return changes
