"""Makes a scheduler's saved state fit an optimizer whose groups are in another order.

An optimizer's state follows its parameters by name, but a scheduler has lists with an item for
each group, and knows the groups only by their positions.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydist.checkpoint.state.entries.objects import parts_of
from pydist.checkpoint.state.entries.optimizers import is_optimizer
from pydist.core.errors import PydistError
from pydist.shell.packing import to_file

_BY_GROUP = (
    *("base_lrs", "_last_lr", "min_lrs", "max_lrs"),
    *("lr_lambdas", "base_momentums", "max_momentums"),
)
"""The lists of torch's schedulers that have an item for each group."""
_BY_PHASE = ("_schedulers", "_milestones", "_schedule_phases")
"""Their other lists."""
_SETTINGS = {"base_lrs": "initial_lr", "_last_lr": "lr"}
"""The lists that repeat a setting of the groups."""


class GroupOrigin(NamedTuple):
    """Where a live group's parameters were, in the optimizer that was saved."""

    positions: frozenset[int] | None
    """Of their groups. It is empty for a new group, and None if the files do not say."""
    settings: Mapping[str, Any]
    """What the group takes from those."""


def optimizers_of(scheduler: object) -> list[Any]:
    """The optimizers that an object holds, or that the scheduler inside it holds."""
    return [part for part in parts_of(scheduler) if is_optimizer(part)]


def is_schedule(state: object) -> bool:
    """Whether a value is the state of one of torch's schedulers, or holds such a state."""
    if not isinstance(state, Mapping):
        return False
    return any(key in state for key in _BY_GROUP) or any(map(is_schedule, state.values()))


def has_moved(origins: Sequence[GroupOrigin]) -> bool:
    """Whether a group is known not to be where it was."""
    return any(origin.positions not in (None, {at}) for at, origin in enumerate(origins))


def regrouped(saved: Any, live: Any, origins: Sequence[GroupOrigin], path: str) -> Any:
    """A scheduler's `saved` state for the live groups. `live` is the state that it has now."""
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved
    lengths = (len(saved[key]) for key in _BY_GROUP if isinstance(saved.get(key), list))
    saved_count = next(lengths, len(origins))
    positions = [_positions(saved, saved_count, origins, at) for at in range(len(origins))]
    # A group that was added after the scheduler was made has no item in its lists.
    is_in_order = positions == [{position} for position in range(len(positions))]
    is_unmoved = is_in_order and saved_count <= len(positions)

    state = saved.copy()
    for key, value in saved.items():
        label = f"{path}.{key}"
        if key == "_schedulers" and len(value) == len(live.get(key, ())):
            pairs = zip(value, live[key], strict=True)
            state[key] = [regrouped(*pair, origins, label) for pair in pairs]
        elif isinstance(value, dict):
            state[key] = regrouped(value, live.get(key), origins, label)
        elif is_unmoved or key in _BY_PHASE or not isinstance(value, list | tuple):
            continue
        elif key in _BY_GROUP:
            state[key] = _by_live_group(value, live.get(key), positions, label)
        elif _may_be_by_group(value, live.get(key), saved_count, len(origins), label):
            raise PydistError(
                f"{label} may have an item for each of the optimizer's groups, and those are not "
                "the groups that were saved; give it the same groups in the same order"
            )
    return state


def _positions(
    saved: Mapping[str, Any], saved_count: int, origins: Sequence[GroupOrigin], live_position: int
) -> frozenset[int]:
    """Where the files do not say which group it was, the saved learning rates may."""
    positions, settings = origins[live_position]
    if positions is not None:
        return positions
    candidates = set(range(saved_count))
    for key, setting in _SETTINGS.items():
        if isinstance(saved.get(key), list) and setting in settings:
            rate = float(settings[setting])
            alike = {at for at in candidates if float(saved[key][at]) == rate}
            candidates = alike or candidates
    if live_position in candidates and saved_count == len(origins):
        return frozenset([live_position])
    return frozenset(candidates)


def _are_equal(values: Sequence[Any], label: str) -> bool:
    return len({to_file(value, label)[0] for value in values}) <= 1


def _may_be_by_group(
    saved: Sequence[Any], live: Any, saved_count: int, live_count: int, label: str
) -> bool:
    """Whether an unknown list has a length that follows the groups, and would be misread."""
    if not isinstance(live, list | tuple) or len(live) not in (0, live_count):
        return False
    if len(saved) != len(live) and live:
        return saved_count in (len(saved), live_count)
    return len(saved) == saved_count and not _are_equal(saved, label)


def _by_live_group(
    saved: Sequence[Any], live: Any, positions: Sequence[frozenset[int]], label: str
) -> list[Any]:
    items = []
    for live_position, saved_positions in enumerate(positions):
        candidates = [saved[at] for at in sorted(saved_positions) if at < len(saved)]
        if not candidates and live_position < len(live or ()):
            candidates = [live[live_position]]
        if not candidates or not _are_equal(candidates, label):
            raise PydistError(
                f"{label} was saved as {saved}, which gives the optimizer's group {live_position} "
                "no one value; give the optimizer the groups that were saved"
            )
        items.append(candidates[0])
    return items
