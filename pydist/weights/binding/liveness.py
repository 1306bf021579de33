"""Refuses tensors that fit a layout, but are not the weights that the trainer now has.

A *placeholder* stands in for a weight whose values are kept where `entries` has not found them. A
*stale* tensor had the weight's values once: a copy that FSDP2 gathered, a view that its parameter
has left, or a Megatron buffer that still waits for the other ranks' part of the last step. All have
a valid shape and dtype, so they would be saved or sent like any other tensor.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from inspect import getclosurevars
from typing import Any

from torch import Tensor, nn

from pydist.copy.flat.params import left_behind, place_of
from pydist.core.errors import PydistError, abbreviate
from pydist.integrations.deepspeed.zero import zero_3_placeholders
from pydist.integrations.megatron.compat import GATHER_HOOK_MAKER, MEGATRON, WRAPPER_PACKAGE
from pydist.integrations.torch.dtensor import local_tensor
from pydist.integrations.torch.fsdp import flat_shards, gathered_parameters

_MEGATRON_WRAPPER = "DistributedDataParallel"
_MEGATRON_HOOK_PREFIX = f"{_MEGATRON_WRAPPER}._make_forward_pre_hook.<locals>."
"""How the qualified name of the hook begins by which Megatron waits for its parameters."""


def refuse_placeholders(entries: Mapping[str, Any]) -> None:
    """Refuse a state dict that has placeholders. Its values other than tensors are ignored."""
    tensors = {str(name): value for name, value in entries.items() if isinstance(value, Tensor)}
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise PydistError(f"{abbreviate(lazy, 3)} has no shape yet; run one forward pass first")
    if flat := flat_shards(tensors):
        raise PydistError(
            f"{abbreviate(flat, 3)} is a flat shard of FSDP1; pass the outermost "
            "FullyShardedDataParallel module"
        )
    if empty := zero_3_placeholders(tensors):
        raise PydistError(
            f"{abbreviate(empty, 3)} is an empty placeholder, as under DeepSpeed's ZeRO-3; pass "
            "the module, and not its state_dict(). If its partitions are on NVMe or quantised, "
            "make this call, and each that reads the weights, inside "
            "deepspeed.zero.GatheredParameters(model.parameters())"
        )


def require_live(get_tensors: Callable[[], Mapping[str, Tensor]], side: str) -> None:
    """Refuse a mapping whose tensors its module no longer uses. A module is always read afresh.

    `get_tensors` is called only if the process has any tensor that could be stale.
    """
    gathered = gathered_parameters()
    abandoned_places = left_behind()
    if not gathered and not abandoned_places:
        return
    # A place is a storage and an offset in it.
    places = {name: place_of(tensor) for name, tensor in get_tensors().items() if tensor.numel()}
    storages = {name: storage for name, (storage, _) in places.items()}
    is_written = side == "destination"

    def refuse(names: list[str], what: str) -> None:
        if names:
            raise PydistError(f"the {side}'s {abbreviate(names)} is {what}; pass the module")

    # A gathered copy may be read while it has the shard's values, but a write to it is lost.
    copies = {_storage_of(parameter.copy): parameter for parameter in gathered}
    stale = [
        name
        for name, storage in storages.items()
        if storage in copies and (is_written or not copies[storage].is_current())
    ]
    refuse(stale, "a copy that FSDP2 gathered for one step, and not the weight itself")

    abandoned = [name for name, place in places.items() if place in abandoned_places]
    refuse(abandoned, "a view that its parameter has since left")

    if is_written:
        shards = {_storage_of(parameter.shard) for parameter in gathered}
        hidden = [name for name, storage in storages.items() if storage in shards]
        refuse(hidden, "hidden behind a copy that FSDP2 has gathered, which would keep its values")


def _storage_of(tensor: Tensor) -> int:
    storage, _ = place_of(local_tensor(tensor))
    return storage


def require_gathered(weights: nn.Module, side: str) -> None:
    """Refuse a Megatron model that has not yet gathered the other ranks' part of its last step.

    With `overlap_param_gather`, Megatron leaves that to the next forward pass. To gather here could
    hang, since not every rank of Megatron's group need be in this call.
    """
    for bucket_group in _overlapped_bucket_groups(weights):
        if _awaits_gather(bucket_group, side):
            raise PydistError(
                f"the {side} is partly a step old, because of Megatron's overlap_param_gather; "
                "after optimizer.step(), call start_param_sync(force_sync=True) on each chunk's "
                "DistributedDataParallel, on every rank"
            )


def _awaits_gather(bucket_group: Any, side: str) -> bool:
    """Whether a gather is in flight for a group of Megatron's buckets, or is due before a read.

    Two attributes may be absent. Without either, the answer errs towards a refusal.
    """
    # Only a group whose optimizer state is sharded knows among how many ranks.
    if getattr(bucket_group, "intra_distributed_optimizer_instance_size", None) == 1:
        return False
    if MEGATRON.read(bucket_group, "param_gather_handle") is not None:
        return True
    if side == "destination" or MEGATRON.read(bucket_group, "param_gather_dispatched"):
        return False
    # The first reduction of gradients fills this cache. Before it, no step has been taken.
    gradient_shards = getattr(bucket_group, "cached_grad_buffer_shard_list", None)
    return gradient_shards is None or any(shard is not None for shard in gradient_shards)


def _overlapped_bucket_groups(weights: nn.Module) -> Iterator[Any]:
    """The groups of buckets of each Megatron chunk that has `overlap_param_gather` set."""
    if WRAPPER_PACKAGE not in sys.modules:
        return
    chunks = weights if isinstance(weights, nn.ModuleList) else [weights]
    for chunk in chunks:
        wrapper = _megatron_wrapper_of(chunk)
        if wrapper is not None and MEGATRON.read(wrapper, "ddp_config").overlap_param_gather:
            yield from MEGATRON.read(wrapper, "bucket_groups")
            yield from MEGATRON.read(wrapper, "expert_parallel_bucket_groups")


def _megatron_wrapper_of(chunk: nn.Module) -> Any:
    """The Megatron DistributedDataParallel that a chunk is or is wrapped in, or None."""
    for kind in type(chunk).__mro__:
        if kind.__name__ == _MEGATRON_WRAPPER and kind.__module__.startswith("megatron."):
            return chunk

    # An unwrapped chunk leads to its wrapper only by the forward hook that the wrapper gave it.
    for hook in chunk._forward_pre_hooks.values():
        MEGATRON.require(GATHER_HOOK_MAKER)
        if getattr(hook, "__qualname__", "").startswith(_MEGATRON_HOOK_PREFIX):
            closure = getclosurevars(hook).nonlocals
            if "self" not in closure:
                raise MEGATRON.error_for(GATHER_HOOK_MAKER)
            return closure["self"]
    return None
