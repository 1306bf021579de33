"""A peft model that is saved without its frozen base, as `lora="adapter"` asks.

A load then leaves the live base as it is, so that must be the base that was trained on. It may well
not be: a model that was built on the meta device has no values yet, and an instruct model has the
pretrained one's config. So the state keeps a *sample* of the base: the first few values of some of
its tensors. Whichever rank holds those values in a later layout compares them.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from pydist.checkpoint.state.modules import ModuleEntry
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.layout import index_of
from pydist.shell.collective import Collective
from pydist.weights.binding.modules import unwrapped

BASE = "base"
"""The key of the sample among a module's details, and the name by which `allow_different` accepts
another base."""

_SAMPLED_TENSORS = 256
_SAMPLED_NUMEL = 16
_TOLERANCE = 2.0**-7
"""A base may be loaded in another dtype, of which bfloat16 is the coarsest."""
_SMALLEST_FLOAT16 = 2.0**-24

BaseSample: TypeAlias = dict[str, list[float]]
"""The first values of some logical tensors, by name."""


class FrozenBase(NamedTuple):
    """What a save leaves out of a peft model. It is the same on all ranks."""

    names: frozenset[str]
    """The logical tensors."""
    sample: BaseSample


def _own_base_names(module: ModuleEntry) -> set[str]:
    """This rank's logical tensors that are frozen and no adapter's, with what quantises them."""
    assert isinstance(module.weights, nn.Module)
    configs: Any = unwrapped(module.weights).peft_config
    adapters = set(configs)
    frozen = {name for name in module.frozen_names() if adapters.isdisjoint(name.split("."))}

    def belongs_to_frozen(name: str) -> bool:
        """bitsandbytes keeps a weight's scales under names such as "weight.absmax"."""
        return name.partition(".weight.")[0] + ".weight" in frozen

    own_names = {name for names in module.logical_names for name in names}
    return frozen | set(filter(belongs_to_frozen, own_names))


def frozen_base_of(channel: Collective, module: ModuleEntry) -> FrozenBase:
    """Collective. Find a peft model's base, and sample it."""
    with channel.all_or_raise() as ballot:
        ballot.vote("names", sorted(_own_base_names(module)))
    names = sorted(set().union(*ballot.values("names", list[str])))

    sampled = names[:: max(ceil_div(len(names), _SAMPLED_TENSORS), 1)]
    with channel.all_or_raise() as ballot:
        ballot.vote("sample", _first_values(module, set(sampled)))
    sample: BaseSample = {}
    for part in ballot.values("sample", BaseSample):
        sample |= part
    return FrozenBase(frozenset(names), dict(sorted(sample.items())))


def without_base(module: ModuleEntry, base: FrozenBase) -> dict[str, Tensor]:
    """This rank's tensors that are no part of the base, by their local names."""
    tensors = dict(module.bound.found)
    for local, logical_names in zip(module.shard.locals, module.logical_names, strict=True):
        if base.names.issuperset(logical_names):
            for name in (local.name, *local.aliases):
                tensors.pop(name, None)
    return tensors


def _first_values(module: ModuleEntry, names: Collection[str]) -> BaseSample:
    """The sample of those named tensors whose first element this rank holds."""
    logical_names = index_of(module.layout).names
    pieces = module.shard.pieces
    pieces = pieces[(pieces.tensor != PADDING) & ~pieces.start.any(axis=1)]
    sample = {}
    for tensor, local, offset, width, stride in zip(
        pieces.tensor.tolist(),
        pieces.local.tolist(),
        pieces.offset.tolist(),
        pieces.shape[:, -1].tolist(),
        pieces.strides[:, -1].tolist(),
        strict=True,
    ):
        name = logical_names[tensor]
        if name not in names:
            continue
        live = module.bound.found[module.shard.locals[local].name].detach()
        positions = offset + stride * torch.arange(min(width, _SAMPLED_NUMEL), device=live.device)
        values = live.reshape(-1)[positions].float().nan_to_num()
        sample[name] = values.tolist()
    return sample


def require_same_base(module: ModuleEntry, saved: Mapping[str, list[float]]) -> None:
    """Refuse a module whose base does not have the saved sample, as far as this rank can tell."""
    different = []
    for name, live_values in _first_values(module, saved).items():
        # Another layout may give this rank fewer of the values, or more.
        pairs = zip(live_values, saved[name], strict=False)
        if any(abs(live - old) > _TOLERANCE * abs(old) + _SMALLEST_FLOAT16 for live, old in pairs):
            different.append(name)
    if different:
        raise PydistError(
            f"the state's {module.name} was saved without its base, and has another base now: "
            f"{abbreviate(different, 3)} has other values. Load the base that it was trained on "
            f"first. If the difference is meant, pass allow_different=['{BASE}']"
        )
