"""Refuses tensors that only stand in for a weight whose values are kept elsewhere.

A placeholder has a valid shape and dtype, so it would be saved or sent like any other tensor.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pydist.core.errors import PydistError, some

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
