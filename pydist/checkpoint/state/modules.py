"""Takes a training state in: the kind of each entry, and each module with its layout.

`save_state` and `load_state` both begin here, so they accept and refuse the same states.
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor, nn

from pydist.checkpoint.formats.training_state import MODEL, EntryKind
from pydist.checkpoint.state.entries.kinds import entry_kind
from pydist.checkpoint.state.entries.optimizers import finish_param_gathers
from pydist.copy.memory import identity
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.views import Ints
from pydist.core.job.messages import Ballot
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import local_shard_of
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.lora import has_lora
from pydist.integrations.torch.dtensor import local_tensor
from pydist.integrations.torch.shard_views import view_origin
from pydist.integrations.transformers.same_function import config_text
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import PLUS_ONE, Weights
from pydist.weights.binding.entries import why_gathered
from pydist.weights.binding.modules import has_adapters, pretrained_in, unwrapped
from pydist.weights.sharded_model import ShardedModel

Layouts: TypeAlias = Layout | Mapping[str, Layout]
"""The layout of the entry "model", or the layouts of several modules by their entries' names."""

_ADAPTER_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "alpha")


def _layouts_by_name(layout: Layouts | None) -> Mapping[str, Layout]:
    if isinstance(layout, Layout):
        return {MODEL: layout}
    return layout or {}


def given_layout(name: str, layout: Layouts | None) -> Layout | None:
    """The layout that the caller has given for one entry, if any."""
    return _layouts_by_name(layout).get(name)


def vote_on_entries(
    ballot: Ballot, state: Mapping[str, object], layout: Layouts | None
) -> dict[str, EntryKind]:
    """Check a state, and return each entry's kind. `require_same_entries` follows the ballot.

    The result is sorted by name, so that all ranks go through the entries in one order.
    """
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise PydistError('state must map names to objects, as in {"model": model}')
    kinds = {name: entry_kind(name, state[name]) for name in sorted(state)}

    for name in (name for name, kind in kinds.items() if kind == "module"):
        if has_lora(megatron.as_one_module(state[name])):
            raise PydistError(
                f"the state's {name} has Megatron-Bridge's adapters, which pydist can publish and "
                "send to engines, and cannot resume; save this run with Bridge's own checkpoints"
            )

    names_with_layout = sorted(_layouts_by_name(layout))
    must_be_modules = dict.fromkeys(names_with_layout)
    if MODEL in kinds:
        must_be_modules[MODEL] = None
    not_modules = [name for name in must_be_modules if kinds.get(name) != "module"]
    if not_modules:
        raise PydistError(f"the state's {abbreviate(not_modules)} must be a module")

    ballot.vote("the state's entries", kinds)
    ballot.vote("which have a layout", names_with_layout)
    return kinds


def require_same_entries(ballot: Ballot) -> None:
    """Refuse ranks whose states differ, since they would make different collective calls."""
    ballot.require_same("the state's entries")
    ballot.require_same("which have a layout")


def _pretrained_inside(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost transformers models among a module's descendants, each with its path."""
    for name, child in unwrapped(module).named_children():
        pretrained = pretrained_in(child)
        if pretrained is None:
            yield from _pretrained_inside(child, f"{path}{name}.")
        else:
            yield f"{path}{name}", pretrained


class _LogicalParts(NamedTuple):
    """For each of a rank's local tensors, the logical tensors that it has a part of."""

    numbers: list[Ints]
    names: list[list[str]]
    description: bytes
    """All of the rank's pieces, for `gather_arrangements`."""


@remembered
def _logical_parts(layout: Layout, rank: int) -> _LogicalParts:
    """An empty local tensor has no pieces, and still counts as a part of its own logical tensor."""
    shard = local_shard_of(layout, rank).shard
    pieces = shard.pieces
    numbers_by_local = [{local.tensor} for local in shard.locals]
    for number, local_index in zip(pieces.tensor.tolist(), pieces.local.tolist(), strict=True):
        numbers_by_local[local_index].add(number)
    ordered = [sorted(numbers - {PADDING}) for numbers in numbers_by_local]

    all_names = index_of(layout).names
    names = [[all_names[number] for number in numbers] for numbers in ordered]
    shapes = [(local.name, local.shape) for local in shard.locals]
    # The first column numbers the logical tensors, which their names have described already.
    description = (repr(shapes) + repr(names)).encode() + pieces.rows[:, 1:].tobytes()
    return _LogicalParts([np.array(numbers, np.int64) for numbers in ordered], names, description)


class ModuleEntry:
    """A module of a training state, or a mapping of tensors, as this rank holds it.

    Attributes:
        name: The entry's name in the state.
        sharded: The module with its layout on all ranks.
        shard: This rank's local tensors and their pieces.
        bound: The live tensors that those are.
    """

    def __init__(self, name: str, sharded: ShardedModel, rank: int) -> None:
        assert sharded.weights is not None
        self.name = name
        self.sharded = sharded
        self.rank = rank
        self.weights: Weights = sharded.weights
        self.layout = sharded.layout
        self.shard = sharded.end.shard
        self.bound = sharded.bind()

        shifted = [local.name for local in self.shard.locals if local.name.endswith(PLUS_ONE)]
        if shifted:
            raise PydistError(
                f"{abbreviate(shifted)} would be rounded, since it is stored plus one"
            )

    @cached_property
    def logical_numbers(self) -> list[Ints]:
        """For each local tensor, the numbers of the logical tensors that it has a part of."""
        return _logical_parts(self.layout, self.rank).numbers

    @cached_property
    def logical_names(self) -> list[list[str]]:
        """The same by name."""
        return _logical_parts(self.layout, self.rank).names

    @cached_property
    def local_indices(self) -> dict[object, int]:
        """Each live tensor's index among the local tensors, by the tensor's `identity`."""
        tensors = self.bound.found
        indices: dict[object, int] = {}
        for index, local in enumerate(self.shard.locals):
            for name in (local.name, *local.aliases):
                if name in tensors:
                    indices[identity(tensors[name])] = index
        return indices

    def shard_views(self) -> dict[int, list[Tensor]]:
        """Its shard views, by the id of the trainer's own tensor that has them."""
        views: dict[int, list[Tensor]] = {}
        # A tied weight has one view under several names.
        for tensor in {id(tensor): tensor for tensor in self.bound.found.values()}.values():
            origin = view_origin(tensor)
            if origin is not None:
                views.setdefault(id(origin.owner), []).append(tensor)
        return views

    def logical_names_in(self, tensors: Iterable[Tensor]) -> set[str]:
        """The logical tensors that some of the module's live tensors have a part of."""
        names: set[str] = set()
        for tensor in tensors:
            names.update(self.logical_names[self.local_indices[identity(tensor)]])
        return names

    def frozen_names(self) -> set[str]:
        """The logical tensors of this rank's parameters that take no gradient."""
        parameters = (tensor for tensor in self.bound.given if isinstance(tensor, nn.Parameter))
        frozen = (parameter for parameter in parameters if not parameter.requires_grad)
        return self.logical_names_in(map(local_tensor, frozen))

    def extras(self) -> dict[str, Any]:
        """The items of its `state_dict` that are outside the layout, but for empty tensors."""
        return {
            name: value
            for name, value in self.bound.unplaced().items()
            if not isinstance(value, Tensor) or value.numel()
        }

    def config(self) -> Any:
        """What says which function the weights compute: a config, its JSON, or None."""
        pretrained = pretrained_in(self.weights)
        return self.layout.model.config_json if pretrained is None else pretrained.config

    def inner_configs(self) -> dict[str, str]:
        """The configs of the transformers models inside a module of another class, as JSON.

        A peft model has one, and so has a critic with a head of its own. The folders of such
        modules have no config.json.
        """
        if not isinstance(self.weights, nn.Module) or "transformers" not in sys.modules:
            return {}
        if pretrained_in(self.weights) is not None:
            return {}
        return {path: config_text(model.config) for path, model in _pretrained_inside(self.weights)}

    def _adapter_configs(self) -> Mapping[str, Any]:
        if not has_adapters(self.weights):
            return {}
        module: Any = self.weights
        configs: Any = unwrapped(module).peft_config
        return dict(configs)

    def adapter_settings(self) -> dict[str, dict[str, Any]]:
        """For each of a peft model's adapters, the settings that scale it."""
        settings = {}
        for adapter, config in self._adapter_configs().items():
            keys = [key for key in _ADAPTER_SCALE_SETTINGS if hasattr(config, key)]
            settings[adapter] = {key: getattr(config, key) for key in keys}
        return settings

    def learns_prompts(self) -> bool:
        """Whether it is a peft model that trains a prompt, which cannot be merged into weights."""
        return any(config.is_prompt_learning for config in self._adapter_configs().values())


def take_module(
    channel: Collective,
    name: str,
    value: Any,
    layout: Layout | None = None,
    model: ModelSpec | None = None,
) -> ModuleEntry:
    """Collective. Find the layout of a module, a lone parameter or a mapping of tensors.

    `model` is ignored unless the module is Megatron's and has no `layout`.
    """
    weights = {name: value} if isinstance(value, nn.Parameter) else value
    needs_model = layout is None and megatron.chunks_of(megatron.as_one_module(weights))
    sharded = ShardedModel(
        channel,
        weights,
        layout=layout,
        model=model if needs_model else None,
        side=f"state's {name}",
    )
    with channel.all_or_raise():
        if isinstance(weights, nn.Module) and (reason := why_gathered(weights)):
            raise PydistError(
                f"the state's {name} is under FSDP1 and has {reason}, so its shards cannot be "
                "resumed; use FSDP2's fully_shard, or save_checkpoint for the weights alone"
            )
        return ModuleEntry(name, sharded, channel.rank)


def take_modules(
    channel: Collective,
    state: Mapping[str, object],
    kinds: Mapping[str, EntryKind],
    layout: Layouts | None,
    model: ModelSpec | None,
) -> dict[str, ModuleEntry]:
    """Collective. `take_module` for each module in `kinds`, once its weights are up to date."""
    finish_param_gathers(state[name] for name in kinds)
    modules = {}
    for name, kind in kinds.items():
        if kind == "module":
            module_layout = given_layout(name, layout)
            modules[name] = take_module(channel, name, state[name], module_layout, model)
    return modules


class Arrangements(NamedTuple):
    """Digests that are equal between two runs if each rank has the same part of a module."""

    overall: str
    """The digest for all the modules together. States of format 1 have only this one."""
    by_module: dict[str, str]


def _joint_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def gather_arrangements(channel: Collective, modules: Iterable[ModuleEntry]) -> Arrangements:
    """Collective. Digest which part of each module each rank has.

    The digests are stored, so any change to them makes old states look like another layout.
    """
    overall = hashlib.sha256()
    own_digests = {}
    for module in modules:
        description = _logical_parts(module.layout, module.rank).description
        overall.update(description)
        own_digests[module.name] = hashlib.sha256(description).hexdigest()[:16]

    by_rank = channel.gather((overall.hexdigest()[:16], own_digests), tuple[str, dict[str, str]])
    by_module = {}
    for name in own_digests:
        by_module[name] = _joint_digest(digests[name] for _, digests in by_rank)
    return Arrangements(_joint_digest(digest for digest, _ in by_rank), by_module)
