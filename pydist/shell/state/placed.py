"""A training state's modules, each in its layout."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor, nn

from pydist.core.errors import PydistError, some
from pydist.core.formats.training_state import MODEL, Kind
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.spec import ModelSpec
from pydist.shell.group.channel import Channel
from pydist.shell.sync.sharded_model import ShardedModel
from pydist.shell.sync.sharded_model import first_module as first_module
from pydist.tensors.copying.memory import identity
from pydist.tensors.training.objects import kind_of
from pydist.tensors.weights import megatron
from pydist.tensors.weights.binding import PLUS_ONE, Weights
from pydist.tensors.weights.expected import local_tensor
from pydist.tensors.weights.placeholders import is_fsdp1

Layouts: TypeAlias = Layout | Mapping[str, Layout]


class Placed:
    """A module, or a mapping of tensors, on this rank."""

    def __init__(self, name: str, sharded: ShardedModel, rank: int) -> None:
        assert sharded.weights is not None
        self.name, self.sharded, self.rank = name, sharded, rank
        self.weights: Weights = sharded.weights
        self.layout, self.shard, self.bound = sharded.layout, sharded.end.shard, sharded.bind()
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


def place(
    channel: Channel, name: str, value: Any, layout: Layouts | None, model: ModelSpec | None
) -> Placed:
    """Collective. Only a Megatron module takes `model`."""
    weights = {name: value} if isinstance(value, nn.Parameter) else value
    given = layout_for(name, layout)
    takes_model = given is None and megatron.chunks_of(megatron.as_one_module(weights))
    sharded = ShardedModel(
        channel, weights, layout=given, model=model if takes_model else None, side=f"state's {name}"
    )
    with channel.together():
        if isinstance(weights, nn.Module) and is_fsdp1(weights):
            raise PydistError(
                f"the state's {name} is under FSDP1, whose flat shards cannot be resumed; use "
                "FSDP2's fully_shard, or save_checkpoint for the weights alone"
            )
        return Placed(name, sharded, channel.rank)


def arrangement_of(channel: Channel, modules: Iterable[Placed]) -> str:
    """Collective. Equal where each rank has the same part of every module."""
    own = hashlib.sha256()
    for placed in modules:
        own.update(repr([(x.name, x.shape) for x in placed.shard.locals]).encode())
        own.update(repr(placed.logical).encode() + placed.shard.pieces.rows[:, 1:].tobytes())
    everyone = "".join(channel.gather(own.hexdigest()[:16], str))
    return hashlib.sha256(everyone.encode()).hexdigest()[:16]
