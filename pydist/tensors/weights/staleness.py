"""Notices tensors whose values are older than their trainer's."""

import sys
from collections.abc import Callable, Iterator, Mapping
from inspect import getclosurevars
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from pydist.core.errors import PydistError, some
from pydist.tensors.buffers.params import left_behind, place_of
from pydist.tensors.warning import warn

_MEGATRON_HOOK = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"


def _gathered_by_fsdp2() -> Iterator[tuple[int, int]]:
    """The storage of each whole copy that FSDP2 keeps from a forward pass, and its shard's."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    for reference in list(states.values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for parameter in (p for group in groups for p in getattr(group, "fsdp_params", ())):
            whole = getattr(parameter, "_unsharded_param", None)
            if type(whole) is Parameter and whole.untyped_storage().nbytes():
                yield place_of(whole)[0], place_of(parameter.sharded_param._local_tensor)[0]


def warn_if_stale(tensors: Callable[[], Mapping[str, Tensor]], side: str) -> None:
    copies, views = dict(_gathered_by_fsdp2()), left_behind()
    if not copies and not views:
        return
    places = {name: place_of(tensor) for name, tensor in tensors().items() if tensor.numel()}
    for stale, why in (
        ([n for n in places if places[n][0] in copies], "a copy that FSDP2 gathered for one step"),
        ([n for n in places if places[n] in views], "a view that its parameter has since left"),
    ):
        if stale:
            warn(f"the {side}'s {some(stale)} is {why}, so its values may be old; pass the module")
    shards = set(copies.values()) if side == "destination" else ()
    if hidden := [name for name in places if places[name][0] in shards]:
        warn(
            f"FSDP2 has gathered the destination's {some(hidden)}, so its next forward pass will "
            "use the old values; pass the module"
        )


def _overlapped_buckets(weights: Module) -> Iterator[Any]:
    """Those of Megatron's wrappers. An unwrapped chunk leads to its wrapper by a forward hook."""
    for chunk in weights if isinstance(weights, ModuleList) else [weights]:
        hooks = chunk._forward_pre_hooks.values()
        its = (hook for hook in hooks if getattr(hook, "__qualname__", "") == _MEGATRON_HOOK)
        wrapper: Any = next((getclosurevars(hook).nonlocals["self"] for hook in its), chunk)
        if hasattr(wrapper, "bucket_groups") and wrapper.ddp_config.overlap_param_gather:
            yield from (*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups)


def require_gathered(weights: Module, side: str) -> None:
    """After a step, Megatron may leave the other ranks' new weights to the next forward pass.

    To gather them here could hang, since not every rank of its group need be in this call.
    """
    for group in _overlapped_buckets(weights):
        has_learnt = any(
            x is not None for x in getattr(group, "cached_grad_buffer_shard_list", [0])
        )
        is_due = has_learnt and not group.param_gather_dispatched and side != "destination"
        is_shared = getattr(group, "intra_distributed_optimizer_instance_size", 0) != 1
        if is_shared and (is_due or group.param_gather_handle is not None):
            raise PydistError(
                f"the {side} is partly a step old, because of Megatron's overlap_param_gather; "
                "after optimizer.step(), call start_param_sync(force_sync=True) on each chunk's "
                "DistributedDataParallel, on every rank"
            )
