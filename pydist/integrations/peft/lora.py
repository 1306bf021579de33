"""Plain LoRA, merged shard by shard. Only the thin factors are ever gathered.

LoRA changes a weight by `scaling * B @ A`. A rank needs only the rows of B and the columns of A
that its shard of the weight has. A weight that stacks experts has such a product for each expert,
and any other weight is treated as a stack of one. A flat shard is a few windows, end to end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.copy.low_rank import LowRankUpdate, add_products
from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.views import boxes_of_ranges
from pydist.core.geometry.windows import Ranges, Window, window_shape
from pydist.integrations.peft.compat import LORA_LAYERS, PEFT
from pydist.integrations.torch.dtensor import local_tensor, whole_shape, window_of
from pydist.integrations.torch.gathering import wholes
from pydist.integrations.torch.shard_views import flat_place

_PARAMETER_WRAPPER = "ParamWrapper"
"""peft's layer for a bare parameter, such as a stack of experts."""
_PLAIN_LAYERS = {f"{LORA_LAYERS}.{name}" for name in ("Linear", "Embedding", _PARAMETER_WRAPPER)}
_ONLY_EXPERT = ((0, 1),)
_BYTES_HELD_PER_FACTOR_VALUE = 16
"""A value is held in up to four float32 copies: sent, gathered, scaled and rearranged."""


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
    """Whether `merges_of` takes a layer: it is peft's own LoRA, with no variant and no bias."""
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


class LoraMerge(NamedTuple):
    """One weight, with all the adapters that are to be added to it."""

    weight: Tensor
    windows: Sequence[Window]
    """The experts, rows and columns of each part of this rank's shard."""
    adapters: list[tuple[LiveFactors, float]]
    """Each adapter's factors, with its scale."""

    def new_shard(self) -> Tensor:
        """Memory for this rank's shard of the merged weight."""
        shard = local_tensor(self.weight)
        return torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)

    def map_tensors(self, change: Callable[[Any], Any]) -> "LoraMerge":
        """The same merge, with `change` of its weight and of each factor in their places."""
        adapters = [
            (factors._replace(a=change(factors.a), b=change(factors.b)), scale)
            for factors, scale in self.adapters
        ]
        return LoraMerge(change(self.weight), self.windows, adapters)


def _windows_of(name: str, weight: Tensor) -> list[Window]:
    """The parts of a weight, taken as a stack, that lie end to end in this rank's shard."""
    place = flat_place(weight)
    if place is None:
        return [(_ONLY_EXPERT, *window_of(name, weight))[-3:]]
    begin, end = place.range
    if begin == end:
        return []
    stack_shape = (1, *place.shape)[-3:]
    _, starts, shapes = boxes_of_ranges(np.array([stack_shape]), np.array([begin]), np.array([end]))
    windows: list[Window] = []
    for start, stop in zip(starts.tolist(), (starts + shapes).tolist(), strict=True):
        windows.append(tuple(((low, high),) for low, high in zip(start, stop, strict=True)))
    return windows


def merges_of(layer: Any, path: str) -> dict[str, LoraMerge]:
    """What a plain layer's active adapters add to its base, by the weights' names there.

    `path` is the layer's name in errors.
    """
    merges: dict[str, LoraMerge] = {}
    for wrapper in _wrappers(layer):
        adapters = [
            (factors_of(wrapper, adapter), wrapper.scaling[adapter])
            for adapter in wrapper.active_adapters
            if adapter in wrapper.scaling and adapter not in wrapper.merged_adapters
        ]
        if wrapper.disable_adapters or not adapters:
            continue
        key = adapted_key(wrapper)
        weight = getattr(layer.get_base_layer(), key)
        if dtype_name(weight.dtype) not in CASTABLE:
            raise PydistError(f"peft cannot merge into {path}.{key}, which is {weight.dtype}")
        windows = _windows_of(f"{path}.{key}", weight)
        merges.setdefault(key, LoraMerge(weight, windows, [])).adapters.extend(adapters)
    return merges


@torch.no_grad()
def merge_into(shards: Sequence[tuple[LoraMerge, Tensor]], staging_bytes: int) -> None:
    """Fill each merge's new shard. Collective if the factors are sharded.

    Half of `staging_bytes` is for the factors of several layers, and half for their products.
    """
    batch: list[tuple[LoraMerge, Tensor]] = []
    batch_bytes = 0
    for merge, shard in shards:
        # These sizes are of whole tensors, so all ranks make the same batches.
        numel = 0
        for factors, _ in merge.adapters:
            numel += math.prod(whole_shape(factors.a)) + math.prod(whole_shape(factors.b))
        nbytes = numel * _BYTES_HELD_PER_FACTOR_VALUE
        if batch and batch_bytes + nbytes > staging_bytes // 2:
            _merge_batch(batch, staging_bytes // 2)
            batch = []
            batch_bytes = 0
        batch.append((merge, shard))
        batch_bytes += nbytes
    _merge_batch(batch, staging_bytes // 2)


def _merge_batch(shards: Sequence[tuple[LoraMerge, Tensor]], scratch_bytes: int) -> None:
    # This gathers, so a rank whose shards are empty must get here too.
    sharded_factors = []
    for merge, _ in shards:
        for factors, _ in merge.adapters:
            sharded_factors += [factors.a, factors.b]
    whole_factors = iter(wholes(sharded_factors))

    updates: list[LowRankUpdate] = []
    for merge, shard in shards:
        adapters = [
            (factors._replace(a=next(whole_factors), b=next(whole_factors)), scale)
            for factors, scale in merge.adapters
        ]
        if shard.numel():
            updates += _updates_of(merge._replace(adapters=adapters), shard)
    add_products(updates, scratch_bytes)


def _updates_of(merge: LoraMerge, shard: Tensor) -> Iterator[LowRankUpdate]:
    """The arithmetic for this rank's shard, from a merge whose factors are whole."""
    wide_dtype = torch.promote_types(shard.dtype, torch.float32)
    stacks = []
    for factors, scale in merge.adapters:
        # peft keeps B as (out, rank * experts), and A as (experts * rank, in).
        a = factors.a.detach().to(shard.device, wide_dtype) * scale
        b = factors.b.detach().to(shard.device, wide_dtype)
        left = b.reshape(len(b), -1, factors.experts).permute(2, 0, 1)
        right = a.reshape(factors.experts, -1, a.shape[1])
        stacks.append((right.mT, left.mT) if factors.is_transposed else (left, right))

    olds = [local_tensor(merge.weight)]
    news = [shard]
    if len(merge.windows) > 1:
        sizes = [math.prod(window_shape(window)) for window in merge.windows]
        olds = olds[0].split(sizes)
        news = list(shard.split_with_sizes(sizes))
    for (experts, rows, columns), old, new in zip(merge.windows, olds, news, strict=True):
        lefts = [_select(_select(left, 0, experts), 1, rows) for left, _ in stacks]
        rights = [_select(_select(right, 0, experts), 2, columns) for _, right in stacks]
        # Joined along LoRA's rank, the factors of several adapters give the sum of their changes.
        yield LowRankUpdate(old, new, _joined(lefts, 2), _joined(rights, 1))


def _select(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """The given ranges of one dim, joined."""
    if ranges == ((0, tensor.shape[dim]),):
        return tensor
    return _joined([tensor.narrow(dim, low, high - low) for low, high in ranges], dim)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
