"""Keeps a draft's loader and kernels away from the layers that it shares with its target.

A draft's checkpoint may have a stale embedding and head, which its loader would write over the
target's. And a kernel that repacks the head a second time would scramble it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from pydist.serving.worker.module import dressed_as
from pydist.weights.tracing.ledger import key_of


class Slot(NamedTuple):
    """The place of a layer in a module's tree."""

    parent: nn.Module
    name: str

    @property
    def layer(self) -> Any:
        return self.parent._modules[self.name]


def shared_slots(draft: nn.Module, target: nn.Module) -> list[Slot]:
    """Where the draft has a layer with a weight of the target's.

    vLLM puts the target's very layer there, and SGLang gives the draft's own layer that weight.
    """
    storages = {key_of(weight) for weight in target.parameters() if weight.numel()}
    slots = []
    for parent in draft.modules():
        for name, child in parent._modules.items():
            weights = () if child is None else child.parameters(recurse=False)
            if any(key_of(weight) in storages for weight in weights):
                slots.append(Slot(parent, name))
    return slots


def _load_nothing(*_: object, **__: object) -> None:
    pass


def stand_in_for(layer: nn.Module) -> nn.Module:
    """A layer with the same attributes, whose parameters take any tensor and keep none."""
    stand_in = copy.copy(layer)
    stand_in._parameters = {}
    for name, weight in layer.named_parameters(recurse=False):
        blank: Any = dressed_as(torch.empty_like(weight.data, device="meta"), weight)
        blank.weight_loader = _load_nothing
        stand_in._parameters[name] = blank
    return stand_in


@contextmanager
def replaced(layers: dict[Slot, nn.Module | None]) -> Iterator[None]:
    """In this block, the slots have these layers. None leaves a slot empty."""
    originals = {slot: slot.layer for slot in layers}
    for slot, layer in layers.items():
        slot.parent._modules[slot.name] = layer
    try:
        yield
    finally:
        for slot, layer in originals.items():
            slot.parent._modules[slot.name] = layer
