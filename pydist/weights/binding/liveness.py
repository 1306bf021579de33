"""Refuses tensors whose values are older than their trainer's."""

import sys
from collections.abc import Callable, Iterator, Mapping
from inspect import getclosurevars
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import Module, ModuleList, Parameter

from pydist.copy.flat.params import left_behind, place_of
from pydist.core.errors import PydistError, some
from pydist.integrations.torch.dtensor import window_of
from pydist.weights.binding.specs import local_tensor

_MEGATRON_HOOK = "DistributedDataParallel._make_forward_pre_hook.<locals>.hook"


def _gathered_by_fsdp2() -> Iterator[Any]:
    """FSDP2's record of each parameter of which it keeps a whole copy from a forward pass."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    # A weak dictionary iterates in Python, and would raise if another thread sharded a module.
    for reference in list(getattr(states, "data", states).values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for parameter in (p for group in groups for p in getattr(group, "fsdp_params", ())):
            whole = getattr(parameter, "_unsharded_param", None)
            if isinstance(whole, Parameter) and local_tensor(whole).untyped_storage().nbytes():
                yield parameter


def _storage_of(tensor: Tensor) -> int:
    return place_of(local_tensor(tensor))[0]


def _is_current(parameter: Any) -> bool:
    """Whether FSDP2's whole copy still has the values of this rank's shard."""
    whole, shard = parameter._unsharded_param, parameter.sharded_param
    if isinstance(whole, DTensor):
        return False  # Tensor parallelism cuts it too, and its rows are not compared.
    part = whole.detach()
    for dim, ranges in enumerate(window_of("a parameter", shard)):
        rows = [part.narrow(dim, low, high - low) for low, high in ranges]
        part = torch.cat(rows or [part.narrow(dim, 0, 0)], dim)
    own = local_tensor(shard).detach()
    return torch.equal(part.flatten(), own.to(part).flatten())


def require_live(tensors: Callable[[], Mapping[str, Tensor]], side: str) -> None:
    """Refuse a mapping whose tensors its module no longer uses. A module is always read afresh."""
    gathered, old_views = list(_gathered_by_fsdp2()), left_behind()
    if not gathered and not old_views:
        return
    places = {name: place_of(tensor) for name, tensor in tensors().items() if tensor.numel()}
    is_written = side == "destination"

    def refuse(names: list[str], what: str) -> None:
        if names:
            raise PydistError(f"the {side}'s {some(names)} is {what}; pass the module")

    copies = {_storage_of(parameter._unsharded_param): parameter for parameter in gathered}
    stale = [
        name
        for name, (storage, _) in places.items()
        if storage in copies and (is_written or not _is_current(copies[storage]))
    ]
    refuse(stale, "a copy that FSDP2 gathered for one step, and not the weight itself")
    left = [name for name, place in places.items() if place in old_views]
    refuse(left, "a view that its parameter has since left")
    if is_written:
        shards = {_storage_of(parameter.sharded_param) for parameter in gathered}
        hidden = [name for name, (storage, _) in places.items() if storage in shards]
        refuse(hidden, "hidden behind a copy that FSDP2 has gathered, which would keep its values")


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


_FLATTENED = "_fsdp_flattened"
"""FSDP1 sets this attribute on every parameter that it manages."""


def _is_zero_3(name: str, tensor: Tensor) -> bool:
    if "ds_numel" in vars(tensor):
        return bool(vars(tensor)["ds_numel"] != tensor.numel())
    # state_dict() detaches a parameter from DeepSpeed's attributes, and leaves only its shape.
    return name.rpartition(".")[2] == "weight" and tensor.shape == (0,)


def _flat_shards(tensors: Mapping[str, Tensor]) -> list[str]:
    """FSDP1's own flat parameters, or else the originals while those are views of its shards."""
    flat = [name for name in tensors if name.endswith("_flat_param")]
    originals = {name: x for name, x in tensors.items() if _FLATTENED in vars(x)}
    is_gathered = any(tensor.ndim > 1 for tensor in originals.values())
    return flat if flat or is_gathered else list(originals)


def refuse_placeholders(entries: Mapping[str, Any]) -> None:
    """`entries` is a state dict, in which values other than tensors are ignored."""
    tensors = {str(name): value for name, value in entries.items() if isinstance(value, Tensor)}
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise PydistError(f"{some(lazy, 3)} has no shape yet; run one forward pass first")
    if flat := _flat_shards(tensors):
        raise PydistError(
            f"{some(flat, 3)} is a flat shard of FSDP1; pass the outermost "
            "FullyShardedDataParallel module, or use FSDP2's fully_shard"
        )
    if empty := [name for name, tensor in tensors.items() if _is_zero_3(name, tensor)]:
        raise PydistError(
            f"{some(empty, 3)} is an empty placeholder, as under DeepSpeed's ZeRO-3; make this "
            "call, and each that reads the weights, inside "
            "deepspeed.zero.GatheredParameters(model.parameters())"
        )


def is_fsdp1(module: nn.Module) -> bool:
    """Whether FSDP1 manages any of the module's parameters, and so gathers in `state_dict()`."""
    return any(_FLATTENED in vars(parameter) for parameter in module.parameters())
