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


class LayerPlace(NamedTuple):
    """The place of a layer in a module's tree."""

    parent: nn.Module
    name: str

    @property
    def layer(self) -> Any:
        return self.parent._modules[self.name]


def shared_places(draft: nn.Module, target: nn.Module) -> list[LayerPlace]:
    """Where the draft has a layer with a weight of the target's.

    vLLM puts the target's very layer there, and SGLang gives the draft's own layer that weight.
    """
    storages = {key_of(weight) for weight in target.parameters() if weight.numel()}
    places = []
    for parent in draft.modules():
        for name, child in parent._modules.items():
            weights = () if child is None else child.parameters(recurse=False)
            if any(key_of(weight) in storages for weight in weights):
                places.append(LayerPlace(parent, name))
    return places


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
def replaced(layers: dict[LayerPlace, nn.Module | None]) -> Iterator[None]:
    """In this block, the places have these layers. None leaves a place empty."""
    originals = {place: place.layer for place in layers}
    for place, layer in layers.items():
        place.parent._modules[place.name] = layer
    try:
        yield
    finally:
        for place, layer in originals.items():
            place.parent._modules[place.name] = layer
