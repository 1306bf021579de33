"""Reads and writes the weights of ZeRO stage 3 in its partitions, with no gather.

A parameter's partition is the truth, and any whole copy is derived from it. The one exception is
`GatheredParameters`, inside which the user may change the copy. There a parameter is taken as the
whole tensor that it appears to be.
"""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError
from pydist.integrations.deepspeed.compat import (
    DEEPSPEED,
    FRAGMENTS,
    FULL_NUMEL,
    GATHER_DEPTH,
    PARTITIONS,
    STAGE_3_MASTERS,
)
from pydist.integrations.torch.shard_views import (
    FlatPlace,
    ViewOrigin,
    flat_place,
    shard_view,
    trainers_own,
)

STAGE_3_OPTIMIZER = "DeepSpeedZeroOptimizer_Stage3"


def is_in_use() -> bool:
    """Whether this process has imported DeepSpeed."""
    return "deepspeed" in sys.modules


def _is_partitioned(value: object) -> bool:
    return isinstance(value, nn.Parameter) and FULL_NUMEL in vars(value)


@cache
def _gather_depth_attribute() -> str:
    DEEPSPEED.require(*PARTITIONS)
    return str(DEEPSPEED.get(GATHER_DEPTH))


def _is_gathered_by_user(parameter: Tensor) -> bool:
    return bool(vars(parameter).get(_gather_depth_attribute()))


def _is_in_memory(parameter: Any) -> bool:
    """Whether a parameter's partition has its plain values: it is not on NVMe, nor quantised."""
    partition = parameter.ds_tensor
    if partition is None or partition.final_location is not None:
        return False
    return bool(partition.dtype == parameter.dtype and partition.numel() == partition.ds_numel)


def place_of(parameter: Any) -> FlatPlace:
    """Which partition of a parameter of ZeRO-3's this rank has."""
    return FlatPlace(
        shape=tuple(parameter.ds_shape),
        start=0,
        shard_numel=parameter.ds_tensor.ds_numel,
        position=parameter.ds_zero_partition_rank,
        parts=parameter.ds_zero_partition_world_size,
        group=parameter.ds_process_group,
        device=parameter.device,
    )


def partition_view(value: Any) -> Any:
    """A shard view of the partition of a parameter of ZeRO-3's. Any other value as it is."""
    if not _is_partitioned(value) or _is_gathered_by_user(value) or not _is_in_memory(value):
        return value
    place = place_of(value)
    begin, end = place.range
    return shard_view(value.ds_tensor[: end - begin], place, ViewOrigin(value))


def with_partition_views(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entries, with `partition_view` of each. Tied parameters share a view."""
    parameters = {id(value): value for value in entries.values() if _is_partitioned(value)}
    if not parameters:
        return entries
    views = {key: partition_view(parameter) for key, parameter in parameters.items()}
    return {name: views.get(id(value), value) for name, value in entries.items()}


def zero_3_placeholders(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors whose values ZeRO-3 keeps where no shard view can reach them."""
    return [name for name, tensor in tensors.items() if _is_placeholder(name, tensor)]


def _is_placeholder(name: str, tensor: Tensor) -> bool:
    attributes = vars(tensor)
    if FULL_NUMEL in attributes:
        return bool(attributes[FULL_NUMEL] != tensor.numel())
    # state_dict() detaches a parameter from DeepSpeed's attributes, and leaves only its shape.
    # The shape also gives a partitioned model away if DeepSpeed ever renames the attribute.
    is_empty_weight = name.rpartition(".")[2] == "weight" and tensor.shape == (0,)
    return is_empty_weight and flat_place(tensor) is None


# Writing.


def why_masters_are_unreachable(optimizer: Any) -> str | None:
    """What keeps the masters and moments of a stage 3 optimizer from being used in place."""
    DEEPSPEED.require(*STAGE_3_MASTERS)
    if optimizer.swap_optimizer:
        return "keeps its state on NVMe"
    if optimizer.zenflow or type(optimizer).__name__ != STAGE_3_OPTIMIZER:
        return "updates its state in the background"
    return None


def _stage_3_optimizers(parameters: Iterable[Tensor]) -> list[Any]:
    optimizers = (vars(parameter).get("_z3_optimizer") for parameter in parameters)
    return list({id(each): each for each in optimizers if each is not None}.values())


def _partitioned_among(values: Iterable[object]) -> list[Any]:
    """The parameters of ZeRO-3's that some values are, or are views of."""
    tensors = (trainers_own(value) for value in values if isinstance(value, Tensor))
    return list(filter(_is_partitioned, tensors))


def require_writable(values: Iterable[object]) -> None:
    """Refuse weights to which a write would be undone, because it cannot reach all their copies."""
    parameters = _partitioned_among(values)
    reasons = map(why_masters_are_unreachable, _stage_3_optimizers(parameters))
    reason = next(filter(None, reasons), None)
    if reason is None and not all(map(_is_in_memory, parameters)):
        reason = "keeps partitions on NVMe, or quantised"
    if reason:
        raise PydistError(
            f"ZeRO-3 {reason}, and would undo a write to the weights; load them before "
            "deepspeed.initialize, or use the engine's own load_checkpoint"
        )


def finish_write(values: Iterable[object], written: Iterable[Tensor]) -> None:
    """Carry a write on to the masters, and drop the copies that ZeRO-3 has gathered.

    Args:
        values: All the entries of the weights. Every rank must drop the same copies, or their next
            gathers would not match, and a rank with no part of a weight has not written it.
        written: Those that this rank has written.
    """
    for tensor in written:
        parameter: Any = trainers_own(tensor)
        if _is_partitioned(parameter):
            _finish_partition(parameter, is_whole=parameter is tensor)
        elif vars(parameter).get("_hp_mapping") is not None:
            DEEPSPEED.require(*FRAGMENTS)
            fragment = parameter._hp_mapping
            address = fragment.lp_fragment_address
            values_here = parameter.data.flatten().narrow(0, address.start, address.numel)
            fragment.hp_fragment.data.copy_(values_here)
    _drop_gathered(_partitioned_among(values))


def _finish_partition(parameter: Any, *, is_whole: bool) -> None:
    partition = parameter.ds_tensor
    if is_whole:  # The write went to the copy inside `GatheredParameters`.
        begin, end = place_of(parameter).range
        partition[: end - begin] = parameter.data.flatten()[begin:end]

    optimizer = vars(parameter).get("_z3_optimizer")
    # A frozen parameter has no master.
    position = optimizer and optimizer.grad_position.get(optimizer.get_param_id(parameter))
    if position:
        sub_group, offset, numel = position
        master = optimizer.fp32_partitioned_groups_flat[sub_group].data[offset : offset + numel]
        if master.data_ptr() != partition.data_ptr():
            master.copy_(partition)


def _drop_gathered(parameters: list[Any]) -> None:
    """Free the whole copies of small or prefetched parameters. The next pass gathers them anew."""
    # A freed parameter gets a new empty tensor, which autograd must be able to use.
    with torch.inference_mode(False):
        if not any(map(_is_gathered_by_user, parameters)):
            # Only the optimizer can also end the gathers that it has started ahead of time.
            for optimizer in _stage_3_optimizers(parameters):
                optimizer._partition_all_parameters()
        for parameter in parameters:
            if parameter.ds_status.name == "AVAILABLE" and not _is_gathered_by_user(parameter):
                parameter.ds_active_sub_modules.clear()
                parameter.partition()
            # ZeRO++ keeps a second partition for each node, and makes it anew from a gather.
            parameter.ds_secondary_tensor = None
