"""Plain LoRA, merged shard by shard. Only a layer's two thin factors are ever gathered."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import Ranges
from pydist.integrations.torch.dtensor import whole, window_of
from pydist.weights.binding.specs import local_tensor

_PLAIN = {f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")}
_CACHED_BYTES = 1 << 20


def _nested(layer: Any) -> Iterator[Any]:
    """A module with several adapted parameters has a wrapper for each."""
    while "base_layer" in layer._modules:
        yield layer
        layer = layer.base_layer


def is_plain(layer: Any) -> bool:
    return "base_layer" in layer._modules and all(
        f"{type(each).__module__}.{type(each).__name__}" in _PLAIN
        and not (each.disable_adapters and each.merged)
        and not any(x in each.lora_variant or each.lora_bias.get(x) for x in each.active_adapters)
        for each in _nested(layer)
    )


def _factors(layer: Any, adapter: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Stacks of matrices, one for each expert, whose products are the weight's change."""
    if adapter in layer.lora_A:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        is_transposed = layer.fan_in_fan_out
    else:
        a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        is_transposed = True
    if (experts := getattr(layer, "num_experts", 1)) > 1:
        is_transposed = not getattr(layer, "_did_swap_in_out_features", False)
    left = whole(b).unflatten(1, (-1, experts)).permute(2, 0, 1).to(dtype) * layer.scaling[adapter]
    right = whole(a).unflatten(0, (experts, -1)).to(dtype)
    return (right.mT, left.mT) if is_transposed else (left, right)


def _kept(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    parts = [tensor.narrow(dim, low, high - low) for low, high in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _add(layer: Any, adapters: list[str], weight: Tensor, name: str, most_bytes: int) -> Tensor:
    shard, wide = local_tensor(weight), torch.promote_types(weight.dtype, torch.float32)
    lefts, rights = zip(*(_factors(layer, adapter, wide) for adapter in adapters), strict=True)
    result = torch.empty_like(shard, memory_format=torch.contiguous_format)
    if not shard.numel():
        return result
    experts, rows, columns = [((0, 1),), *window_of(name, weight)][-3:]
    left = torch.cat([_kept(_kept(x, 0, experts), 1, rows) for x in lefts], 2).to(shard.device)
    right = torch.cat([_kept(_kept(x, 0, experts), 2, columns) for x in rights], 1).to(shard.device)
    most_bytes = min(most_bytes // 2, _CACHED_BYTES) if shard.is_cpu else most_bytes // 2
    step = max(most_bytes // (shard.shape[-1] * wide.itemsize), 1)
    stacks = (x if x.ndim == 3 else x[None] for x in (result, shard, left, right))
    for new, old, b, a in zip(*stacks, strict=True):
        for at in range(0, len(new), step):
            part = slice(at, at + step)
            new[part] = old[part].to(wide, copy=True).addmm_(b[part], a)
    return result


def merged(layer: Any, path: str, staging_bytes: int, *, values: bool) -> Any:
    """The base layer, with new weights. Without `values` they are not written."""
    base = layer.get_base_layer()
    for each in _nested(layer):
        adapters = [x for x in each.active_adapters if x in each.scaling]
        adapters = [x for x in adapters if x not in each.merged_adapters]
        if each.disable_adapters or not adapters:
            continue
        weight = getattr(base, key := getattr(each, "parameter_name", "weight"))
        if dtype_name(weight.dtype) not in CASTABLE:
            raise PydistError(f"peft cannot merge into {path}.{key}, which is {weight.dtype}")
        if values:
            result = _add(each, adapters, weight, f"{path}.{key}", staging_bytes)
        else:
            result = torch.empty_like(local_tensor(weight))
        if isinstance(weight, DTensor):
            mesh, places, stride = weight.device_mesh, weight.placements, weight.stride()
            result = DTensor.from_local(result, mesh, places, shape=weight.shape, stride=stride)
        setattr(base, key, nn.Parameter(result, False))
    return base
