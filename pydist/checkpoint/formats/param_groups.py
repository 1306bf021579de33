"""Decides which saved settings each of an optimizer's live groups takes.

Groups are matched by their parameters, and not by their order. Parameters that now share a group
must have been saved with the same settings.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydist.checkpoint.state.entries.optimizers import POSITION
from pydist.checkpoint.state.entries.schedulers import GroupOrigin
from pydist.checkpoint.state.saved import Record
from pydist.core.errors import PydistError, some
from pydist.core.models.skipping import Skip
from pydist.shell.packing import to_text

_MEGATRONS_MARKS = ("wd_mult", "lr_mult", "is_decoupled_lr")
"""What tells Megatron's groups apart."""
_TELLING = ("betas", "momentum", "alpha", "rho")
"""Settings that tell algorithms apart, for files that do not name theirs."""


class Member(NamedTuple):
    """A parameter of a live group, with what was saved for it."""

    name: str
    ndim: int
    record: Record


def _candidates(member: Member, live: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """The saved groups that a parameter may have been in. Only Megatron's files leave a choice."""
    groups = member.record.groups
    if len(groups) == 1:
        return groups
    marks = {key: live[key] for key in _MEGATRONS_MARKS if key in live}
    if marks:
        alike = [x for x in groups if all(x.get(key) == mark for key, mark in marks.items())]
    else:
        # Megatron decays every parameter but biases and vectors, such as the weights of norms.
        decays = member.ndim != 1 and not member.name.endswith(".bias")
        alike = [group for group in groups if bool(group.get("wd_mult", decays)) == decays]
    return alike or groups


def origin_of(
    name: str, live: Mapping[str, Any], members: Sequence[Member], skip: Skip, *, is_named: bool
) -> GroupOrigin:
    """What a live group takes from the groups that its parameters were saved in.

    Args:
        name: The optimizer's.
        live: The group.
        members: Those of its parameters that were saved.
        skip: The group keeps its own value of a setting that this matches, as "name.setting".
        is_named: Whether the files name their optimizer's algorithm.
    """
    sources: dict[int, tuple[Mapping[str, Any], Member]] = {}
    for member in members:
        for group in _candidates(member, live):
            sources.setdefault(id(group), (group, member))
    groups = [group for group, _ in sources.values()]
    keys = dict.fromkeys(key for group in groups for key in group if key != POSITION)

    odd = [key for key in _TELLING if (key in keys) != (key in live)]
    if odd and not is_named:
        raise PydistError(f"{name} is not the kind that was saved: only one has {some(odd)}")

    is_megatrons = "wd_mult" in keys or "wd_mult" in live
    settings = {}
    for key in keys:
        # Megatron's step is among each parameter's scalars.
        if skip.matches(f"{name}.{key}") or (is_megatrons and key == "step"):
            continue
        values: dict[str, tuple[Any, Member]] = {}
        for group, member in sources.values():
            if key in group:
                values.setdefault(to_text(group[key], name), (group[key], member))
        if len(values) == 1:
            ((settings[key], _),) = values.values()
        elif key in live or not is_megatrons:
            raise _mixed(name, key, *values.values())

    has_positions = all(POSITION in group for group in groups)
    positions = frozenset(group[POSITION] for group in groups) if has_positions else None
    return GroupOrigin(positions, settings)


def _mixed(name: str, key: str, *values: tuple[Any, Member]) -> PydistError:
    (value, member), (other_value, other), *_ = values
    keep = f'pass skip="{name}.{key}" to keep the live groups\' own'
    if member is other:
        return PydistError(
            f"the files have groups with {key} of {value} and {other_value}, and do not say which "
            f"{member.name} was in; set it in {name}'s groups, and {keep}"
        )
    return PydistError(
        f"{name} has {member.name} and {other.name} in one group, but they were saved with "
        f"{key} of {value} and {other_value}; give it the same groups, or {keep}"
    )


def origins_of_empty_groups(
    groups: Sequence[Mapping[str, Any]],
    origins: Mapping[int, GroupOrigin],
    saved_groups: Sequence[Mapping[str, Any]],
) -> dict[int, GroupOrigin]:
    """A group with no parameters goes by its order among such, since a schedule still has it.

    `origins` and the result are by the ids of the live groups.
    """
    taken = {position for origin in origins.values() for position in origin.positions or ()}
    left = [group for group in saved_groups if group[POSITION] not in taken]
    empty = [group for group in groups if not group["params"]]
    if len(left) != len(empty):
        return {}
    found = {}
    for group, saved in zip(empty, left, strict=True):
        settings = {key: value for key, value in saved.items() if key != POSITION}
        found[id(group)] = GroupOrigin(frozenset([saved[POSITION]]), settings)
    return found
