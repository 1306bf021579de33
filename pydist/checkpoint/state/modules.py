"""A training state's modules, each in its layout."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from pydist.checkpoint.formats.training_state import MODEL, Kind
from pydist.checkpoint.state.entries.objects import kind_of
from pydist.copy.memory import identity
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.spec import ModelSpec
from pydist.integrations.megatron import module as megatron
from pydist.integrations.transformers.same_function import config_text
from pydist.shell.channel import Collective
from pydist.weights.binding.binding import PLUS_ONE, Weights
from pydist.weights.binding.expected import local_tensor
from pydist.weights.binding.modules import has_adapters, pretrained_in, unwrapped
from pydist.weights.binding.placeholders import is_fsdp1
from pydist.weights.sharded_model import ShardedModel

Layouts: TypeAlias = Layout | Mapping[str, Layout]

_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora", "alpha")


def _pretrained_inside(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost transformers models among a module's descendants, each with its path."""
    for name, child in unwrapped(module).named_children():
        pretrained = pretrained_in(child)
        if pretrained is None:
            yield from _pretrained_inside(child, f"{path}{name}.")
        else:
            yield f"{path}{name}", pretrained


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

    def frozen(self) -> set[str]:
        """The logical tensors of this rank's parameters that take no gradient."""
        parameters = (tensor for tensor in self.bound.given if isinstance(tensor, nn.Parameter))
        return self.logical_in(local_tensor(x) for x in parameters if not x.requires_grad)

    def extras(self) -> dict[str, Any]:
        """The entries of its `state_dict` that have a value, and no place in the layout."""
        unplaced = self.bound.unplaced().items()
        return {name: x for name, x in unplaced if not isinstance(x, Tensor) or x.numel()}

    def config(self) -> Any:
        """What says which function the weights compute: a config, its JSON, or None."""
        pretrained = pretrained_in(self.weights)
        return self.layout.model.config_json if pretrained is None else pretrained.config

    def inner_configs(self) -> dict[str, str]:
        """The configs of the transformers models inside a module of another class, as JSON.

        Such are a peft model, and a critic with a head of its own. Their folders have no config.
        """
        is_module = isinstance(self.weights, nn.Module)
        if not is_module or "transformers" not in sys.modules:
            return {}
        if pretrained_in(self.weights) is not None:
            return {}
        return {path: config_text(model.config) for path, model in _pretrained_inside(self.weights)}

    def adapter_settings(self) -> dict[str, dict[str, Any]]:
        """For each of a peft model's adapters, the settings that scale it."""
        if not has_adapters(self.weights):
            return {}
        module: Any = self.weights
        configs: Any = unwrapped(module).peft_config
        return {
            adapter: {key: getattr(config, key) for key in _SCALES if hasattr(config, key)}
            for adapter, config in configs.items()
        }


def kinds_in(
    channel: Collective, state: Mapping[str, object], layout: Layouts | None
) -> dict[str, Kind]:
    """Collective. They are in one order on all ranks."""
    with channel.all_or_raise() as ballot:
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
    channel: Collective, name: str, value: Any, layout: Layouts | None, model: ModelSpec | None
) -> Placed:
    """Collective. Only a Megatron module takes `model`."""
    weights = {name: value} if isinstance(value, nn.Parameter) else value
    given = layout_for(name, layout)
    takes_model = given is None and megatron.chunks_of(megatron.as_one_module(weights))
    sharded = ShardedModel(
        channel, weights, layout=given, model=model if takes_model else None, side=f"state's {name}"
    )
    with channel.all_or_raise():
        if isinstance(weights, nn.Module) and is_fsdp1(weights):
            raise PydistError(
                f"the state's {name} is under FSDP1, whose flat shards cannot be resumed; use "
                "FSDP2's fully_shard, or save_checkpoint for the weights alone"
            )
        return Placed(name, sharded, channel.rank)


class Arrangements(NamedTuple):
    """Digests that are equal where each rank has the same part of a module."""

    whole: str
    """Of all the modules. States of format 1 have only this one."""
    by_module: dict[str, str]


def arrangements_of(channel: Collective, modules: Iterable[Placed]) -> Arrangements:
    """Collective."""
    whole, own = hashlib.sha256(), {}
    for placed in modules:
        shapes = [(local.name, local.shape) for local in placed.shard.locals]
        description = (repr(shapes) + repr(placed.logical)).encode()
        description += placed.shard.pieces.rows[:, 1:].tobytes()
        whole.update(description)
        own[placed.name] = hashlib.sha256(description).hexdigest()[:16]
    everyone = channel.gather((whole.hexdigest()[:16], own), tuple[str, dict[str, str]])

    def joined(digests: Iterable[str]) -> str:
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    by_module = {name: joined(digests[name] for _, digests in everyone) for name in own}
    return Arrangements(joined(digest for digest, _ in everyone), by_module)
