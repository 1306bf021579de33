"""Takes a rank's list of pipeline stages as one module.

A stage is a model with only some of its layers, under the names that those have in the whole. Each
stage becomes a child whose name is a wrapper's component, so that its tensors keep those names.
"""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from pydist.core.models.names import STAGE_COMPONENTS, unwrapped
from pydist.integrations.torch.shard_views import weight_key
from pydist.weights.binding.entries import entries_of
from pydist.weights.binding.modules import is_a

W = TypeVar("W")


def as_module(weights: W | Sequence[nn.Module]) -> W | nn.Module:
    """A list of stages as one module. Anything else is returned as it is.

    Modules that use one name for different parameters are told apart by their positions, as in a
    `ModuleList`.
    """
    if not isinstance(weights, list | tuple) or not weights:
        return weights  # type: ignore[return-value]
    # torch.distributed.pipelining holds a stage's module in an object of its own.
    stages = [item.submod if is_a(item, ["_PipelineStageBase"]) else item for item in weights]
    if not all(isinstance(stage, nn.Module) for stage in stages):
        return weights  # type: ignore[return-value]
    if len(stages) == 1:
        only_stage: nn.Module = stages[0]
        return only_stage
    if len(stages) > len(STAGE_COMPONENTS) or _names_collide(stages):
        return nn.ModuleList(stages)
    return nn.ModuleDict(dict(zip(STAGE_COMPONENTS, stages, strict=False)))


def _names_collide(stages: Sequence[nn.Module]) -> bool:
    keys_by_name: dict[str, object] = {}
    for stage in stages:
        entries = entries_of(stage).items()
        keys = {
            unwrapped(name): weight_key(value)
            for name, value in entries
            if isinstance(value, nn.Parameter)
        }
        if any(keys[name] != keys_by_name[name] for name in keys.keys() & keys_by_name.keys()):
            return True
        keys_by_name |= keys
    return False
