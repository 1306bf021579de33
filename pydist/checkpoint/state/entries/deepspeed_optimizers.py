"""Where DeepSpeed's ZeRO optimizers keep each parameter's state.

Each wraps a torch optimizer, and gives it pools of float32 masters to step. In stage 3 a pool has
this rank's partition of each of its parameters. In stages 1 and 2 it is this rank's share of a
whole group laid end to end, and so has all, some or none of a parameter.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from pydist.checkpoint.state.entries.stepped import PoolRange, ShardViews, SteppedParam
from pydist.core.errors import PydistError
from pydist.integrations.deepspeed import zero
from pydist.integrations.deepspeed.compat import DEEPSPEED, FRAGMENTS
from pydist.weights.binding.modules import is_a

_POOLS_AND_GROUPS = {
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups", "bit16_groups"),
    "BF16_Optimizer": ("fp32_groups_flat_partition", "bf16_groups"),
}
"""The classes of stages 1 and 2, each with the attributes that have its pools and parameters."""
_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def is_zero_optimizer(value: object) -> bool:
    return is_a(value, [zero.STAGE_3_OPTIMIZER, *_POOLS_AND_GROUPS])


def zero_params(optimizer: Any, views: ShardViews) -> Iterator[SteppedParam]:
    """The parameters of one of ZeRO's optimizers, pool by pool."""
    is_stage_3 = is_a(optimizer, [zero.STAGE_3_OPTIMIZER])
    reason = None
    if is_stage_3:
        reason = zero.why_masters_are_unreachable(optimizer)
    elif type(optimizer).__name__ not in _POOLS_AND_GROUPS:
        reason = "updates its state in the background"
    if reason:
        raise PydistError(
            f"{type(optimizer).__name__} {reason}, where pydist cannot reach it; use the engine's "
            "own save_checkpoint and load_checkpoint"
        )
    return _stage_3_params(optimizer, views) if is_stage_3 else _stage_1_and_2_params(optimizer)


def _stage_3_params(optimizer: Any, views: ShardViews) -> Iterator[SteppedParam]:
    for number, parameters in enumerate(optimizer.fp16_groups):
        pool = optimizer.fp32_partitioned_groups_flat[number]
        group = optimizer.optimizer.param_groups[optimizer.sub_group_to_group_id[number]]
        owner = optimizer._sub_group_optimizer(number)
        restored: dict[str, Tensor] = {}
        offset = 0
        for parameter in parameters:
            place = zero.place_of(parameter)
            begin, end = place.range
            stepped = pool.data[offset : offset + end - begin]
            # Inside `GatheredParameters` the module has the whole parameter, and no view.
            (held,) = views.get(id(parameter), [parameter])
            flat_offset = begin if held is parameter else None
            param = SteppedParam(held, stepped, flat_offset, group, owner)
            yield param._replace(listed_as=pool, pool=PoolRange(offset, restored))
            offset += place.shard_numel


def _stage_1_and_2_params(optimizer: Any) -> Iterator[SteppedParam]:
    DEEPSPEED.require(*FRAGMENTS)
    owner = optimizer.optimizer
    attributes = _POOLS_AND_GROUPS[type(optimizer).__name__]
    pools, parameter_groups = (DEEPSPEED.read(optimizer, name) for name in attributes)
    for group, pool, parameters in zip(owner.param_groups, pools, parameter_groups, strict=True):
        restored: dict[str, Tensor] = {}
        for parameter in parameters:
            # A parameter of which other ranks have all still shares the pool's scalars.
            begin = offset = numel = 0
            if parameter._hp_mapping is not None:
                begin = parameter._hp_mapping.lp_fragment_address.start
                offset = parameter._hp_mapping.hp_fragment_address.start
                numel = parameter._hp_mapping.hp_fragment_address.numel
            param = SteppedParam(parameter, pool.data[offset : offset + numel], begin, group, owner)
            yield param._replace(listed_as=pool, pool=PoolRange(offset, restored))


class LossScale:
    """The dynamic loss scale of one of ZeRO's optimizers, in the manner of a gradient scaler."""

    def __init__(self, optimizer: Any) -> None:
        self._scaler = optimizer.loss_scaler

    def state_dict(self) -> dict[str, Any]:
        return {key: DEEPSPEED.read(self._scaler, key) for key in _SCALER_KEYS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._scaler).update(state)
