"""Decides how a save stores an optimizer: by parameter if that is right, and else rank by rank.

State that is stored by parameter fits any layout. That needs three things:

1. Each part of a parameter's state is a moment or a scalar.
2. The ranks that hold parts of one parameter agree on its scalars and its settings.
3. Every replica of a parameter has the same moments.

If any rank finds that one does not hold, the whole entry is *local*, and `local_state` stores it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.checkpoint.formats.training_state import OptimizerSettings
from pydist.checkpoint.state.entries import optimizers
from pydist.checkpoint.state.entries.optimizers import ExportedOptimizer, OptimizerReading
from pydist.checkpoint.state.entries.stepped import holds_tensors
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.checkpoint.state.moments import (
    LocatedParam,
    Moment,
    MomentDtypes,
    OptimizerEntry,
    flat_offsets,
    moment_dtypes,
    moment_model,
    order_digest,
)
from pydist.checkpoint.state.tensor_sets import TensorSet, tensor_set
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.views import Ints
from pydist.core.job.messages import Ballot
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.memo import remembered
from pydist.core.planning.planner import local_shard_of
from pydist.core.planning.replicas import replicas_of
from pydist.integrations.torch.dtensor import local_tensor
from pydist.shell.collective import Collective
from pydist.shell.packing import pack_file, pack_text

MomentKey: TypeAlias = tuple[str, str]
"""A module's name, and the key of a moment in the optimizer's state, such as "exp_avg"."""

_SAMPLED_TENSORS = 32
_SAMPLED_ELEMENTS = 64
_ROUNDING = 1e-3
"""Replicas whose samples are this close have only summed their gradients in another order."""


class MomentFacts(NamedTuple):
    """What all ranks must know of a moment in order to give it a layout."""

    module: str
    key: str
    dtypes: MomentDtypes
    is_divided: bool


class SortedOptimizer(NamedTuple):
    """An optimizer's state by parameter."""

    moments: Mapping[MomentKey, Moment]
    """This rank's."""
    facts: list[MomentFacts]
    """Those of every moment that any rank has, in one order."""
    settings: OptimizerSettings
    details: dict[str, Any]


class _SharedSettings(NamedTuple):
    """Logical tensors of one module that have the same group and scalars, as packed texts."""

    module: str
    group: str
    scalars: str
    tensors: TensorSet


class _Sample(NamedTuple):
    """Two sums over a few elements of one replica of a moment."""

    where: str
    """It is equal for replicas."""
    label: str
    weighted_sum: float
    magnitude: float


def sort_optimizer(
    channel: Collective,
    entry: OptimizerEntry,
    reading: OptimizerReading,
    modules: Mapping[str, ModuleEntry],
) -> SortedOptimizer | str:
    """Collective. An optimizer's state by parameter, or else the reason why that is local."""
    with channel.all_or_raise() as ballot:
        try:
            if reason := optimizers.why_only_local(entry.unwrapped, entry.strays):
                raise PydistError(f"it {reason}")
            exported = optimizers.export_optimizer(entry.unwrapped, entry.params, reading)
            moments, own_settings = _split_states(entry, exported)
            details = _details_of(entry, exported, reading)
        except PydistError as error:
            ballot.vote("reason", str(error))
        else:
            ballot.vote("algorithms", sorted(entry.algorithms))
            ballot.vote("settings", own_settings)
            _vote_on_moments(ballot, moments)
    if reasons := ballot.values("reason", str):
        return reasons[0]
    try:
        settings = _agreed_settings(ballot, modules)
    except PydistError as error:
        return f"{entry.class_names}: {error}"
    facts = _agreed_moments(ballot)

    if channel.size > 1 and (reason := _why_ranks_differ(channel, entry, moments, facts, modules)):
        return reason
    return SortedOptimizer(moments, facts, settings, details)


def _split_states(
    entry: OptimizerEntry, exported: ExportedOptimizer
) -> tuple[dict[MomentKey, Moment], list[_SharedSettings]]:
    """Sort this rank's part of an optimizer into its moments and its settings."""
    group_texts = {key: pack_text(group, entry.name) for key, group in exported.groups.items()}
    moments: dict[MomentKey, list[tuple[LocatedParam, Tensor]]] = {}
    numbers: dict[tuple[str, str, str], list[Ints]] = {}
    for located in entry.located:
        param = located.param
        if not param.is_stepped_here:
            continue
        module_name = located.module.name
        tensors, scalars, uncut = param.split_state(exported.states[id(param.key)])
        if uncut:
            raise PydistError(
                f"{type(param.owner).__name__}'s {uncut[0]} for {located.name} is neither a "
                "number nor cut like the parameter"
            )
        for key, tensor in tensors.items():
            moments.setdefault((module_name, key), []).append((located, tensor))

        group_text = group_texts[id(param.group)]
        scalars_text = pack_text(dict(sorted(scalars.items())), located.name)
        numbers.setdefault((module_name, group_text, scalars_text), []).append(
            located.logical_numbers
        )
    return dict(moments), [_SharedSettings(*key, tensor_set(numbers[key])) for key in numbers]


def _details_of(
    entry: OptimizerEntry, exported: ExportedOptimizer, reading: OptimizerReading
) -> dict[str, Any]:
    """What is stored of an optimizer besides its parameters' state."""
    details: dict[str, Any] = {}
    if entry.torch_optimizer is not None:
        details["groups"] = list(exported.groups.values())
    if exported.extras:
        details["extras"] = exported.extras
        details["order"] = order_digest(entry.located)
    for wrapper, state in zip(entry.unwrapped.wrappers, reading.wrapper_states, strict=True):
        if holds_tensors(state):
            raise PydistError(f"{type(wrapper).__name__} has tensors of its own")
        if state is not None:
            details["wrappers"] = reading.wrapper_states
            details["parts"] = len(entry.unwrapped.parts)
    if pack_file(details, entry.name).sharded:
        raise PydistError(f"{entry.class_names} has a DTensor that belongs to no parameter")
    return details


def _vote_on_moments(ballot: Ballot, moments: Mapping[MomentKey, Moment]) -> None:
    facts = []
    for (module, key), moment in moments.items():
        is_divided = bool(flat_offsets(moment))
        facts.append(MomentFacts(module, key, moment_dtypes(moment), is_divided))
    ballot.vote("moments", facts)


def _agreed_moments(ballot: Ballot) -> list[MomentFacts]:
    """Every moment that any rank has, in one order. A pipeline stage may have none of one."""
    merged: dict[MomentKey, MomentFacts] = {}
    for vote in ballot.values("moments", list[MomentFacts]):
        for facts in vote:
            known = merged.get((facts.module, facts.key), facts._replace(dtypes=()))
            merged[facts.module, facts.key] = facts._replace(
                dtypes=known.dtypes + facts.dtypes,
                is_divided=facts.is_divided or known.is_divided,
            )
    return [merged[moment_key] for moment_key in sorted(merged)]


def _agreed_settings(ballot: Ballot, modules: Mapping[str, ModuleEntry]) -> OptimizerSettings:
    """The settings of all ranks' parts of an optimizer, with each distinct value listed once."""
    groups: dict[str, int] = {}
    scalars: dict[str, int] = {}
    indexed: dict[str, list[tuple[tuple[int, int], TensorSet]]] = {}
    for vote in ballot.values("settings", list[_SharedSettings]):
        for shared in vote:
            group_index = groups.setdefault(shared.group, len(groups))
            scalars_index = scalars.setdefault(shared.scalars, len(scalars))
            indices = group_index, scalars_index
            indexed.setdefault(shared.module, []).append((indices, shared.tensors))
    algorithms = set[str]().union(*ballot.values("algorithms", list[str]))
    return OptimizerSettings(
        algorithms=tuple(sorted(algorithms)),
        groups=tuple(groups),
        scalars=tuple(scalars),
        parameters={name: _by_name(modules[name].layout, indexed[name]) for name in indexed},
    )


@remembered
def _by_name(
    layout: Layout, indexed: Sequence[tuple[tuple[int, int], TensorSet]]
) -> dict[str, tuple[int, int]]:
    """Each logical tensor's indices. It may come from several ranks, always with the same."""
    names = index_of(layout).names
    by_name: dict[str, tuple[int, int]] = {}
    for indices, tensors in indexed:
        for begin, end in tensors:
            for name in names[begin:end]:
                if by_name.setdefault(name, indices) != indices:
                    raise PydistError(
                        f"the parts of {name} differ in their optimizer's settings or step"
                    )
    return by_name


def _why_ranks_differ(
    channel: Collective,
    entry: OptimizerEntry,
    moments: Mapping[MomentKey, Moment],
    all_facts: list[MomentFacts],
    modules: Mapping[str, ModuleEntry],
) -> str | None:
    """Collective. Name a moment that only some holders of its parameter have, or have alike."""
    with channel.all_or_raise() as ballot:
        samples: list[_Sample] = []
        for facts in all_facts:
            if facts.is_divided:
                continue
            module = modules[facts.module]
            moment = moments.get((facts.module, facts.key), [])
            if name := _first_without(module, facts, moment):
                ballot.vote("lacking", f"{facts.key} for {name}")
            samples += _samples_of(module, facts.key, moment)
        ballot.vote("samples", samples)

    if lacking := ballot.values("lacking", str):
        return f"only some of the parameter's ranks have {entry.class_names}'s {lacking[0]}"
    firsts: dict[str, _Sample] = {}
    for vote in ballot.values("samples", list[_Sample]):
        for sample in vote:
            first = firsts.setdefault(sample.where, sample)
            allowed = _ROUNDING * max(sample.magnitude, first.magnitude)
            if abs(sample.weighted_sum - first.weighted_sum) > allowed:
                return f"{entry.class_names}'s {sample.label} differs between replicas"
    return None


def _first_without(module: ModuleEntry, facts: MomentFacts, moment: Moment) -> str | None:
    """A local tensor that lacks a moment, although some rank has that for the same parameter."""
    with_moment = {located.local_index for located, _ in moment}
    names = moment_model(module.layout, facts.dtypes).shapes.keys()
    for index, local in enumerate(module.shard.locals):
        is_lacking = index not in with_moment and 0 not in local.shape
        if is_lacking and not names.isdisjoint(module.logical_names[index]):
            return local.name
    return None


@remembered
def _replicated_boxes(layout: Layout, rank: int) -> dict[int, list[int]]:
    """By local tensor, its first box that another rank holds too."""
    index = index_of(layout)
    is_compared = np.ones(len(index.names) + 1, bool)
    is_compared[PADDING] = False
    boxes, views = replicas_of(index, local_shard_of(layout, rank).shard, is_compared)
    local_indices, first_rows = np.unique(views.buffer, return_index=True)
    return dict(zip(local_indices.tolist(), boxes[first_rows].tolist(), strict=True))


def _samples_of(module: ModuleEntry, key: str, moment: Moment) -> Iterator[_Sample]:
    """Samples of a moment, for the first few parameters of which other ranks have replicas."""
    box_of = _replicated_boxes(module.layout, module.rank)
    replicated = [(located, tensor) for located, tensor in moment if located.local_index in box_of]
    for located, tensor in replicated[:_SAMPLED_TENSORS]:
        values = local_tensor(tensor).detach().flatten()
        spaced = values[:: max(len(values) // _SAMPLED_ELEMENTS, 1)].cpu()
        elements = (spaced.real if spaced.is_complex() else spaced).double()
        weights = torch.linspace(1, 2, len(elements), dtype=torch.float64, device="cpu")
        where = f"{module.name} {key} {box_of[located.local_index]} {list(tensor.shape)}"
        sums = float(elements @ weights), float(elements.abs().sum())
        yield _Sample(where, f"{key} for {located.name}", *sums)
