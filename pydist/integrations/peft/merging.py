"""A peft model as the plain model that computes the same, with a route for each adapted layer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist._warnings import warn
from pydist.copy.flat.params import place_of
from pydist.core.errors import PydistError
from pydist.core.planning.pace import STAGING_BYTES
from pydist.integrations.peft import lora
from pydist.integrations.peft.dequantizing import dequantized, forget_quantization, is_quantized
from pydist.integrations.torch.dtensor import whole
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import has_adapters, skeleton_of
from pydist.weights.binding.placeholders import is_fsdp1, refuse_placeholders
from pydist.weights.binding.specs import local_tensor


def _origin(layer: Any) -> Hashable:
    """Equal for tied layers whose adapters are tied too, and which therefore stay tied."""
    tensors = map(local_tensor, layer.parameters())
    return frozenset((*place_of(x), x.numel()) for x in tensors)


class _Walk:
    def __init__(self, staging_bytes: int, values: bool) -> None:
        self._staging_bytes, self._values = staging_bytes, values
        self._merged: dict[Hashable, nn.Parameter] = {}

    def _merge(self, layer: Any, path: str) -> Any:
        origin = _origin(layer)
        if lora.is_plain(layer := dequantized(layer, path)):
            base = lora.merged(layer, path, self._staging_bytes, values=self._values)
        else:
            base = merged_by_peft(layer, path)
        if "weight" in base._parameters:
            base.weight = self._merged.setdefault(origin, base.weight)
        return base

    def plain(self, module: Any, path: str) -> Any:
        children = module._modules
        was_quantized = is_quantized(children.get("base_layer", module))
        if "modules_to_save" in children:
            copies = [name for name in module.active_adapters if name in module.modules_to_save]
            is_on = copies and not module.disable_adapters
            chosen = module.modules_to_save[copies[0]] if is_on else module.original_module
            return self.plain(chosen, path)
        if "base_layer" in children or "token_adapter" in children:
            module = self._merge(module, path)
        elif type(module).__module__.startswith("peft."):
            raise PydistError(f"peft cannot merge {path}, a {type(module).__name__}")
        module = dequantized(module, path)
        if was_quantized and not isinstance(module.weight, DTensor):
            # The GPU has no room for the whole model in a wider dtype.
            module.weight = nn.Parameter(module.weight.cpu(), False)
        for name, child in module.named_children():
            setattr(module, name, self.plain(child, f"{path}.{name}".lstrip(".")))
        return module


def with_adapters_merged(
    weights: Weights | None, staging_bytes: int = STAGING_BYTES, *, values: bool = True
) -> Weights | None:
    """Collective if it is sharded. Without `values`, it only serves to read a layout off."""
    if not isinstance(weights, nn.Module) or not has_adapters(weights):
        return weights
    # state_dict() also makes FSDP2 put its shards back in place of what it had gathered.
    refuse_placeholders(weights.state_dict(keep_vars=True))
    if is_fsdp1(weights):
        raise PydistError("pydist cannot merge adapters under FSDP1; use FSDP2's fully_shard")
    twin = skeleton_of(weights, lambda tensor: tensor)
    for config in twin.peft_config.values():
        if config.is_prompt_learning or config.peft_type == "XLORA":
            raise PydistError(f"peft cannot merge a {type(config).__name__}'s adapter into weights")
    twin = twin.get_base_model() if hasattr(twin, "get_base_model") else twin
    vars(twin).pop("peft_config", None)
    vars(twin).pop("_hf_peft_config_loaded", None)
    forget_quantization(twin)
    with torch.no_grad():
        plain: nn.Module = _Walk(staging_bytes, values).plain(twin, "")
    return plain


def _copy(tensor: Tensor) -> Tensor:
    values = whole(tensor).detach().clone()
    return nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values


def _unloaded(layer: Any) -> Any:
    """`layer` is a copy, which this changes."""
    tuner = layer._modules.get("token_adapter", layer)
    if tuner.disable_adapters:
        if tuner.merged:
            tuner.unmerge()
        return tuner.get_base_layer()
    pending = [name for name in tuner.active_adapters if name not in tuner.merged_adapters]
    # peft would warn of the adapters that the user has merged already.
    for module in layer.modules():
        if "merged_adapters" in vars(module):
            module.merged_adapters = []
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, False, pending)
    layer.merge(adapter_names=pending)
    return tuner.get_base_layer()


def _method_of(layer: Any) -> str:
    variants = [type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()]
    return str(variants[0] if variants else type(layer).__module__.split(".")[2])


def merged_by_peft(layer: Any, path: str) -> Any:
    """The base layer, with new tensors that are sharded as its own were."""
    tuner = layer._modules.get("token_adapter", layer)
    warn(
        f"pydist has no way to merge {_method_of(tuner)} adapters shard by shard, so peft merges "
        "each such layer whole, which is slower",
        RuntimeWarning,
        once=True,
    )
    twin = skeleton_of(layer, _copy)
    try:
        base = _unloaded(twin)
    except Exception as error:  # Each method refuses in its own way.
        raise PydistError(f"peft cannot merge {path}: {error}") from error
    before = tuner.get_base_layer().state_dict(keep_vars=True)
    for name, tensor in list(base.named_parameters()):
        if isinstance(old := before.get(name), DTensor):
            mesh, places = old.device_mesh, old.placements
            shard = distribute_tensor(tensor.data, mesh, places, src_data_rank=None).clone()
            owner, _, key = name.rpartition(".")
            setattr(base.get_submodule(owner), key, nn.Parameter(shard, False))
    return base
