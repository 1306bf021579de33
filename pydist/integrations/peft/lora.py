"""Plain LoRA, merged shard by shard. Only a layer's two thin factors are ever gathered.

LoRA changes a weight by `scaling * B @ A`. A rank needs only the rows of B and the columns of A
that its shard of the weight has. A weight that stacks experts has such a product for each expert,
and any other weight is treated as a stack of one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import Ranges
from pydist.integrations.peft.compat import LORA_LAYERS, PEFT
from pydist.integrations.torch.dtensor import local_tensor, whole, window_of

_PARAMETER_WRAPPER = "ParamWrapper"
"""peft's layer for a bare parameter, such as a stack of experts."""
_PLAIN_LAYERS = {f"{LORA_LAYERS}.{name}" for name in ("Linear", "Embedding", _PARAMETER_WRAPPER)}
_CACHED_BYTES = 1 << 20
"""On the CPU, rows are merged in chunks that stay in the processor's cache."""


def _wrappers(layer: Any) -> Iterator[Any]:
    """The LoRA layers around a base, outermost first. Each adapted parameter has its own."""
    while "base_layer" in layer._modules:
        yield layer
        layer = layer.base_layer


def _wraps_a_parameter(wrapper: Any) -> bool:
    return type(wrapper).__name__ == _PARAMETER_WRAPPER


def adapted_key(wrapper: Any) -> str:
    """The name that the adapted weight has in its own module."""
    return str(PEFT.read(wrapper, "parameter_name")) if _wraps_a_parameter(wrapper) else "weight"


class LiveFactors(NamedTuple):
    """One adapter's factors in one layer. The last two fields are those of an `AdaptedWeight`."""

    a: Tensor
    b: Tensor
    experts: int
    is_transposed: bool


def factors_of(wrapper: Any, adapter: str) -> LiveFactors:
    """An adapter's factors in a plain layer, as peft holds them."""
    if adapter in wrapper.lora_A:
        a = wrapper.lora_A[adapter].weight
        b = wrapper.lora_B[adapter].weight
        is_transposed = wrapper.fan_in_fan_out
    else:
        a = wrapper.lora_embedding_A[adapter]
        b = wrapper.lora_embedding_B[adapter]
        is_transposed = True
    experts = PEFT.read(wrapper, "num_experts") if _wraps_a_parameter(wrapper) else 1
    if experts > 1:
        # With square experts, a wrong guess here would still give the right shape.
        is_transposed = not PEFT.read(wrapper, "_did_swap_in_out_features")
    return LiveFactors(a, b, experts, is_transposed)


def is_plain(layer: Any) -> bool:
    """Whether `merged` can merge a layer: it is peft's own LoRA, with no variant and no bias."""
    return "base_layer" in layer._modules and all(map(is_plain_wrapper, _wrappers(layer)))


def is_plain_wrapper(wrapper: Any) -> bool:
    """`is_plain`, for one of the layers around a base."""
    # Compare exact classes, because a subclass may compute anything.
    kind = type(wrapper)
    if f"{kind.__module__}.{kind.__name__}" not in _PLAIN_LAYERS:
        return False
    if wrapper.disable_adapters and wrapper.merged:
        return False  # The adapters must be taken out of the base again, which peft does.
    return not any(
        adapter in wrapper.lora_variant or wrapper.lora_bias.get(adapter)
        for adapter in wrapper.active_adapters
    )


def merged(layer: Any, path: str, staging_bytes: int, *, values: bool) -> Any:
    """A plain LoRA layer's base, with new weights that have the active adapters in them.

    Args:
        layer: A copy of the layer, which this changes. Its tensors may be the user's own.
        path: The layer's name in errors.
        staging_bytes: The most memory that temporaries may take.
        values: Whether to compute the new weights. Otherwise they are only allocated.
    """
    base = layer.get_base_layer()
    for wrapper in _wrappers(layer):
        adapters = [
            adapter
            for adapter in wrapper.active_adapters
            if adapter in wrapper.scaling and adapter not in wrapper.merged_adapters
        ]
        if wrapper.disable_adapters or not adapters:
            continue
        key = adapted_key(wrapper)
        weight = getattr(base, key)
        if dtype_name(weight.dtype) not in CASTABLE:
            raise PydistError(f"peft cannot merge into {path}.{key}, which is {weight.dtype}")

        if values:
            result = _merged_shard(wrapper, adapters, weight, f"{path}.{key}", staging_bytes)
        else:
            result = torch.empty_like(local_tensor(weight))
        if isinstance(weight, DTensor):
            result = DTensor.from_local(
                result,
                weight.device_mesh,
                weight.placements,
                shape=weight.shape,
                stride=weight.stride(),
            )
        setattr(base, key, nn.Parameter(result, requires_grad=False))
    return base


def _merged_shard(
    wrapper: Any, adapters: list[str], weight: Tensor, name: str, staging_bytes: int
) -> Tensor:
    """This rank's shard of a weight, plus the adapters' change. It is rounded only once."""
    shard = local_tensor(weight)
    wide_dtype = torch.promote_types(weight.dtype, torch.float32)
    # This gathers, so a rank whose shard is empty must get here too.
    factors = [_factors(wrapper, adapter, wide_dtype) for adapter in adapters]
    result = torch.empty_like(shard, memory_format=torch.contiguous_format)
    if not shard.numel():
        return result

    only_expert = ((0, 1),)
    experts, rows, columns = [only_expert, *window_of(name, weight)][-3:]
    lefts = [_select(_select(left, 0, experts), 1, rows) for left, _ in factors]
    rights = [_select(_select(right, 0, experts), 2, columns) for _, right in factors]
    # Joined along LoRA's rank, the factors of several adapters give the sum of their changes.
    left = torch.cat(lefts, 2).to(shard.device)
    right = torch.cat(rights, 1).to(shard.device)

    chunk_bytes = staging_bytes // 2
    if shard.is_cpu:
        chunk_bytes = min(chunk_bytes, _CACHED_BYTES)
    chunk_rows = max(chunk_bytes // (shard.shape[-1] * wide_dtype.itemsize), 1)
    for new, old, b, a in zip(_as_stack(result), _as_stack(shard), left, right, strict=True):
        for start in range(0, len(new), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            new[chunk] = old[chunk].to(wide_dtype, copy=True).addmm_(b[chunk], a)
    return result


def _factors(wrapper: Any, adapter: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two stacks of matrices, one matrix for each expert, whose products are the weight's change.

    Collective if the adapter is sharded.
    """
    a, b, experts, is_transposed = factors_of(wrapper, adapter)

    # peft keeps B as (out, rank * experts), and A as (experts * rank, in).
    left = whole(b).unflatten(1, (-1, experts)).permute(2, 0, 1)
    left = left.to(dtype) * wrapper.scaling[adapter]
    right = whole(a).unflatten(0, (experts, -1)).to(dtype)
    return (right.mT, left.mT) if is_transposed else (left, right)


def _select(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """The given ranges of one dim, joined. One range needs no copy."""
    parts = [tensor.narrow(dim, low, high - low) for low, high in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _as_stack(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 3 else weight[None]
