"""Matches an optimizer's live parameter groups with the groups that were saved.

A resumed run may order its groups differently, or divide the parameters among them differently.
So groups are matched by their parameters, and not by their order: `group_origin` finds the saved
groups that a live group's parameters were in. Parameters that now share a group must have been
saved with the same settings.

A scheduler has lists with an item for each group, and knows the groups only by their positions.
`regroup_schedule` puts those lists in the order of the live groups.

Settings may be tensors, which this module cannot compare, so the caller gives a `Fingerprint`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.names import SkipPatterns

Fingerprint: TypeAlias = Callable[[Any, str], Hashable]
"""Takes a value and its name for errors. The results are equal if the values are."""

POSITION = "pydist.position"
"""Among a saved group's settings, the key of its index in a torch optimizer's `state_dict`."""
_MEGATRON_GROUP_KEYS = ("wd_mult", "lr_mult", "is_decoupled_lr")
"""The settings that tell Megatron's groups apart."""
_ALGORITHM_KEYS = ("betas", "momentum", "alpha", "rho")
"""Settings that tell algorithms apart, for files that do not name theirs."""

_LISTS_BY_GROUP = (
    "base_lrs",
    "_last_lr",
    "min_lrs",
    "max_lrs",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
)
"""The lists of torch's schedulers that have an item for each group."""
_LISTS_BY_PHASE = ("_schedulers", "_milestones", "_schedule_phases")
"""The lists of torch's schedulers that have an item for each phase of the schedule."""
_SETTING_REPEATED_BY = {"base_lrs": "initial_lr", "_last_lr": "lr"}
"""For a scheduler's list, the setting of the groups of which it is a copy."""


class SavedParam(NamedTuple):
    """What an optimizer saved for one parameter, besides its moments."""

    groups: Sequence[Mapping[str, Any]]
    """Its group's settings. There are several if the files do not say which group it was in."""
    scalars: Mapping[str, Any]
    """The part of its state that is not shaped like the parameter, such as its step."""


class GroupMember(NamedTuple):
    """A parameter of a live group, with what was saved for it."""

    name: str
    ndim: int
    saved: SavedParam


class GroupOrigin(NamedTuple):
    """Where a live group's parameters were, in the optimizer that was saved."""

    positions: frozenset[int] | None
    """The indices of their saved groups: empty for a new group, None if the files do not say."""
    settings: Mapping[str, Any]
    """The settings that the live group takes from those groups."""


def _candidate_groups(
    member: GroupMember, live_group: Mapping[str, Any]
) -> Sequence[Mapping[str, Any]]:
    """The saved groups that a parameter may have been in. Only Megatron's files leave a choice."""
    groups = member.saved.groups
    if len(groups) == 1:
        return groups

    keys = [key for key in _MEGATRON_GROUP_KEYS if key in live_group]
    if keys:
        matching = []
        for group in groups:
            if all(group.get(key) == live_group[key] for key in keys):
                matching.append(group)
    else:
        # Megatron decays every parameter but biases and vectors, such as the weights of norms.
        decays = member.ndim != 1 and not member.name.endswith(".bias")
        matching = [group for group in groups if bool(group.get("wd_mult", decays)) == decays]
    return matching or groups


def group_origin(
    name: str,
    live_group: Mapping[str, Any],
    members: Sequence[GroupMember],
    skip: SkipPatterns,
    fingerprint: Fingerprint,
    *,
    names_algorithm: bool,
) -> GroupOrigin:
    """What a live group takes from the groups that its parameters were saved in.

    Args:
        name: The optimizer's name in the state.
        live_group: The group, with the settings that it has now.
        members: Those of its parameters that were saved.
        skip: The group keeps its own value of a setting that this matches, as "name.setting".
        fingerprint: Tells whether two values of a setting are equal.
        names_algorithm: Whether the files name their optimizer's algorithm. If they do not, the
            keys of their groups must fit the live optimizer.
    """
    # By the id of each saved group: the group, and a parameter of it for errors to name.
    sources: dict[int, tuple[Mapping[str, Any], GroupMember]] = {}
    for member in members:
        for group in _candidate_groups(member, live_group):
            sources.setdefault(id(group), (group, member))
    groups = [group for group, _ in sources.values()]
    saved_keys = dict.fromkeys(key for group in groups for key in group if key != POSITION)

    one_sided = [key for key in _ALGORITHM_KEYS if (key in saved_keys) != (key in live_group)]
    if one_sided and not names_algorithm:
        raise PydistError(
            f"{name} is not the kind that was saved: only one has {abbreviate(one_sided)}"
        )

    involves_megatron = "wd_mult" in saved_keys or "wd_mult" in live_group
    settings = {}
    for key in saved_keys:
        if skip.matches(f"{name}.{key}"):
            continue
        if involves_megatron and key == "step":
            continue  # Megatron's step is among each parameter's scalars.

        distinct: dict[Hashable, tuple[Any, GroupMember]] = {}
        for group, member in sources.values():
            if key in group:
                distinct.setdefault(fingerprint(group[key], name), (group[key], member))
        values = list(distinct.values())
        if len(values) == 1:
            settings[key], _ = values[0]
        elif key in live_group or not involves_megatron:
            raise _conflicting_setting(name, key, values[0], values[1])

    if not all(POSITION in group for group in groups):
        return GroupOrigin(None, settings)
    return GroupOrigin(frozenset(group[POSITION] for group in groups), settings)


def _conflicting_setting(
    name: str, key: str, first: tuple[Any, GroupMember], second: tuple[Any, GroupMember]
) -> PydistError:
    """The error for a live group whose parameters were saved with two values of one setting."""
    value, member = first
    other_value, other_member = second
    advice = f'pass skip="{name}.{key}" to keep the live groups\' own'
    if member is other_member:
        return PydistError(
            f"the files have groups with {key} of {value} and {other_value}, and do not say which "
            f"{member.name} was in; set it in {name}'s groups, and {advice}"
        )
    return PydistError(
        f"{name} has {member.name} and {other_member.name} in one group, but they were saved with "
        f"{key} of {value} and {other_value}; give it the same groups, or {advice}"
    )


def empty_group_origins(
    live_groups: Sequence[Mapping[str, Any]],
    origins: Mapping[int, GroupOrigin],
    saved_groups: Sequence[Mapping[str, Any]],
) -> dict[int, GroupOrigin]:
    """Match the live groups that have no parameters, in order, with the saved groups left over.

    Such a group matters because a scheduler still has an item for it. `origins` has the groups
    that are matched already. It and the result are keyed by the ids of the live groups.
    """
    taken_positions: set[int] = set()
    for origin in origins.values():
        taken_positions.update(origin.positions or ())
    left_over = [group for group in saved_groups if group[POSITION] not in taken_positions]
    empty_groups = [group for group in live_groups if not group["params"]]
    if len(left_over) != len(empty_groups):
        return {}

    empty_origins = {}
    for live_group, saved_group in zip(empty_groups, left_over, strict=True):
        settings = {key: value for key, value in saved_group.items() if key != POSITION}
        empty_origins[id(live_group)] = GroupOrigin(frozenset([saved_group[POSITION]]), settings)
    return empty_origins


def any_group_moved(origins: Sequence[GroupOrigin]) -> bool:
    """Whether some live group is known not to be at the position that it was saved at."""
    return any(
        origin.positions not in (None, {position}) for position, origin in enumerate(origins)
    )


def is_scheduler_state(state: object) -> bool:
    """Whether a value is the state of one of torch's schedulers, or holds such a state."""
    if not isinstance(state, Mapping):
        return False
    if any(key in state for key in _LISTS_BY_GROUP):
        return True
    return any(map(is_scheduler_state, state.values()))


def regroup_schedule(
    saved: Any, live: Any, origins: Sequence[GroupOrigin], path: str, fingerprint: Fingerprint
) -> Any:
    """A scheduler's saved state, with its lists in the order of the optimizer's live groups.

    Args:
        saved: The state that was saved. Anything but a dict is returned as it is.
        live: The state that the scheduler has now.
        origins: Where each live group was, in order.
        path: What errors call the state.
        fingerprint: Tells whether two items of a list are equal.
    """
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved

    live_count = len(origins)
    lengths = (len(saved[key]) for key in _LISTS_BY_GROUP if isinstance(saved.get(key), list))
    saved_count = next(lengths, live_count)
    positions = [
        _saved_positions(saved, saved_count, origins, position) for position in range(live_count)
    ]
    is_in_order = positions == [{position} for position in range(live_count)]
    # A group that was added after the scheduler was made has no item in its lists.
    is_unmoved = is_in_order and saved_count <= live_count

    state = saved.copy()
    for key, value in saved.items():
        label = f"{path}.{key}"
        if key == "_schedulers" and len(value) == len(live.get(key, ())):
            state[key] = [
                regroup_schedule(saved_inner, live_inner, origins, label, fingerprint)
                for saved_inner, live_inner in zip(value, live[key], strict=True)
            ]
        elif isinstance(value, dict):
            state[key] = regroup_schedule(value, live.get(key), origins, label, fingerprint)
        elif is_unmoved or key in _LISTS_BY_PHASE or not isinstance(value, list | tuple):
            continue
        elif key in _LISTS_BY_GROUP:
            state[key] = _items_by_live_group(value, live.get(key), positions, label, fingerprint)
        elif _may_be_by_group(value, live.get(key), saved_count, live_count, label, fingerprint):
            raise PydistError(
                f"{label} may have an item for each of the optimizer's groups, and those are not "
                "the groups that were saved; give it the same groups in the same order"
            )
    return state


def _saved_positions(
    saved: Mapping[str, Any], saved_count: int, origins: Sequence[GroupOrigin], live_position: int
) -> frozenset[int]:
    """The positions in a scheduler's saved lists that may belong to one live group."""
    positions, settings = origins[live_position]
    if positions is not None:
        return positions

    # The files do not say which group it was, but the learning rates in the lists may.
    candidates = set(range(saved_count))
    for key, setting in _SETTING_REPEATED_BY.items():
        if isinstance(saved.get(key), list) and setting in settings:
            rate = float(settings[setting])
            matching = {position for position in candidates if float(saved[key][position]) == rate}
            candidates = matching or candidates
    if live_position in candidates and saved_count == len(origins):
        return frozenset([live_position])
    return frozenset(candidates)


def _are_equal(values: Sequence[Any], label: str, fingerprint: Fingerprint) -> bool:
    return len({fingerprint(value, label) for value in values}) <= 1


def _may_be_by_group(
    saved: Sequence[Any],
    live: Any,
    saved_count: int,
    live_count: int,
    label: str,
    fingerprint: Fingerprint,
) -> bool:
    """Whether an unknown list has a length that follows the groups, and would be misread.

    `saved_count` and `live_count` are the numbers of groups then and now.
    """
    if not isinstance(live, list | tuple) or len(live) not in (0, live_count):
        return False
    if live and len(saved) != len(live):
        return saved_count in (len(saved), live_count)
    return len(saved) == saved_count and not _are_equal(saved, label, fingerprint)


def _items_by_live_group(
    saved: Sequence[Any],
    live: Any,
    positions: Sequence[frozenset[int]],
    label: str,
    fingerprint: Fingerprint,
) -> list[Any]:
    """One of a scheduler's lists, reordered. A group that was not saved keeps its live item."""
    items = []
    for live_position, saved_positions in enumerate(positions):
        candidates = [
            saved[position] for position in sorted(saved_positions) if position < len(saved)
        ]
        if not candidates and live_position < len(live or ()):
            candidates = [live[live_position]]
        if not candidates or not _are_equal(candidates, label, fingerprint):
            raise PydistError(
                f"{label} was saved as {saved}, which gives the optimizer's group {live_position} "
                "no one value; give the optimizer the groups that were saved"
            )
        items.append(candidates[0])
    return items
