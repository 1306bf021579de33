"""A training state's modules, each in its layout."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import MODEL, Kind
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.layout import Layout, digest_of, index_of, require_within
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import Planner
from pydist.shell.group.channel import Channel
from pydist.shell.sync.discovery import layout_of
from pydist.tensors.copying.memory import identity
from pydist.tensors.training.objects import kind_of
from pydist.tensors.weights import megatron
from pydist.tensors.weights.binding import PLUS_ONE, Bound, Weights
from pydist.tensors.weights.describing import placed_entries
from pydist.tensors.weights.expected import local_tensor

Layouts: TypeAlias = Layout | Mapping[str, Layout]


class Placed:
    """A module, or a mapping of tensors, on this rank."""

    def __init__(self, name: str, weights: Weights, layout: Layout, rank: int) -> None:
        self.name, self.weights, self.layout, self.rank = name, weights, layout, rank
        end = Planner(layout, [layout], None, None).ends(rank)[0]
        self.shard, self.bound = end.shard, Bound(weights, end, f"state's {name}")
        self.bound.check_settings()
        if shifted := [x.name for x in self.shard.locals if x.name.endswith(PLUS_ONE)]:
            raise PydistError(f"{some(shifted)} would be rounded, since it is stored plus one")

    @cached_property
    def logical(self) -> list[list[str]]:
        """For each local tensor, those that it has a part of. An empty one still has its own."""
        names, numbers = index_of(self.layout).names, [{x.tensor} for x in self.shard.locals]
        for tensor, local in self.shard.pieces.rows[:, :2].tolist():
            numbers[local].add(tensor)
        return [[names[x] for x in sorted(its - {PADDING})] for its in numbers]

    @cached_property
    def numbers(self) -> dict[object, int]:
        """Of the local tensors, by their identities."""
        found, locals_ = self.bound.found, enumerate(self.shard.locals)
        return {
            identity(found[x]): at
            for at, its in locals_
            for x in (its.name, *its.aliases)
            if x in found
        }

    def logical_in(self, tensors: Iterable[Tensor]) -> set[str]:
        return {name for x in tensors for name in self.logical[self.numbers[identity(x)]]}


def padding_of(layout: Layout, rank: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of what belongs to no logical tensor. Megatron trains its vocabulary's padding."""
    if not index_of(layout).holds(rank):
        return {}
    shard, found = index_of(layout).shard(rank), {}
    pieces = shard.pieces[shard.pieces.tensor == PADDING]
    for at, offset, shape, strides in zip(
        *(x.tolist() for x in (pieces.local, pieces.offset, pieces.shape, pieces.strides)),
        strict=True,
    ):
        if (name := shard.locals[at].name) in tensors:
            flat = local_tensor(tensors[name]).detach().view(-1)
            found[f"{name} {offset} {shape}"] = flat[offset:].as_strided(shape, strides)
    return found


def kinds_in(
    channel: Channel, state: Mapping[str, object], layout: Layouts | None
) -> dict[str, Kind]:
    """Collective. They are in one order on all ranks."""
    with channel.together() as ballot:
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise PydistError('state must map names to objects, as in {"model": model}')
        kinds = {name: kind_of(name, state[name]) for name in sorted(state)}
        named = [] if layout is None else [MODEL] if isinstance(layout, Layout) else sorted(layout)
        if strays := [x for x in (*named, *{MODEL} & {*kinds}) if kinds.get(x) != "module"]:
            raise PydistError(f"the state's {some(dict.fromkeys(strays))} must be a module")
        ballot.vote("the state's entries", kinds)
        ballot.vote("which have a layout", named)
    ballot.require_same("the state's entries")
    ballot.require_same("which have a layout")
    return kinds


def layout_for(name: str, layout: Layouts | None) -> Layout | None:
    return ({MODEL: layout} if isinstance(layout, Layout) else layout or {}).get(name)


def first_module(values: Iterable[object]) -> nn.Module | None:
    chunks = (x[0] if isinstance(x, list | tuple) and x else x for x in values)
    return next((chunk for chunk in chunks if isinstance(chunk, nn.Module)), None)


_layouts: WeakKeyDictionary[nn.Module, tuple[object, Layout]] = WeakKeyDictionary()
"""Each with all that it was read from. Tracing a model takes longer than copying its state."""


def _layout_of(
    channel: Channel, owner: nn.Module | None, weights: Weights, model: ModelSpec | None
) -> Layout:
    with channel.together() as ballot:
        facts = placed_entries(weights), model, id(channel.group), channel.rank, channel.size
        known, layout = (None, None) if owner is None else _layouts.get(owner, (None, None))
        ballot.vote("layout", digest_of(layout) if layout and known == facts else "")
    if not layout or ballot.values("layout", str) != [digest_of(layout)]:
        layout = layout_of(weights, model=model, group=channel.group)
    if owner is not None:
        _layouts[owner] = facts, layout
    return layout


def place(
    channel: Channel, name: str, value: Any, layout: Layouts | None, model: ModelSpec | None
) -> Placed:
    """Collective. Only a Megatron module takes `model`."""
    weights: Weights = (
        {name: value} if isinstance(value, nn.Parameter) else megatron.as_one_module(value)
    )
    model = model if megatron.chunks_of(weights) else None
    found = layout_for(name, layout) or _layout_of(channel, first_module([value]), weights, model)
    with channel.together():
        require_within(found, channel.size)
        return Placed(name, weights, found, channel.rank)


def arrangement_of(channel: Channel, modules: Iterable[Placed]) -> str:
    """Collective. Equal where each rank has the same part of every module."""
    own = hashlib.sha256()
    for placed in modules:
        own.update(repr([(x.name, x.shape) for x in placed.shard.locals]).encode())
        own.update(repr(placed.logical).encode() + placed.shard.pieces.rows[:, 1:].tobytes())
    everyone = "".join(channel.gather(own.hexdigest()[:16], str))
    return hashlib.sha256(everyone.encode()).hexdigest()[:16]
