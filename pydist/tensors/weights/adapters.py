"""A peft model as the plain model that it amounts to. Its own tensors stay as they are."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist.core.errors import PydistError, some
from pydist.tensors.weights.binding import Weights
from pydist.tensors.weights.modules import has_adapters, skeleton_of

_PLAIN_LORA = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding"}


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).float()


def _delta(layer: Any, adapter: str) -> Tensor:
    if adapter in layer.lora_A:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        is_transposed = layer.fan_in_fan_out
    else:
        a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        is_transposed = True
    delta: Tensor = (_whole(b) * layer.scaling[adapter]) @ _whole(a)
    return delta.T if is_transposed else delta


def _merge(layer: Any, path: str, values: bool) -> nn.Module:
    kind, base = type(layer), layer.base_layer
    active = [name for name in layer.active_adapters if name in getattr(layer, "scaling", ())]
    is_plain = f"{kind.__module__}.{kind.__name__}" in _PLAIN_LORA and not any(
        name in layer.lora_variant or layer.lora_bias.get(name) for name in active
    )
    if not is_plain:
        raise PydistError(
            f"cannot merge {path}: only plain LoRA on linear and embedding layers is merged, "
            "with no DoRA, adapter bias or quantisation"
        )
    weight = base.weight
    if active := [n for n in active if not (layer.disable_adapters or n in layer.merged_adapters)]:
        if values:
            delta = torch.stack([_delta(layer, name) for name in active]).sum(0)
            if isinstance(weight, DTensor):
                mesh, placements = weight.device_mesh, weight.placements
                delta = distribute_tensor(delta, mesh, placements, src_data_rank=None)
            weight = (weight + delta).to(weight.dtype)
        base.weight = nn.Parameter(weight.detach(), False)
    merged: nn.Module = base
    return merged


def _plain(module: Any, path: str, values: bool, uses: dict[int, int]) -> Any:
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        copies = [n for n in module.active_adapters if n in module.modules_to_save]
        is_on = copies and not module.disable_adapters
        module = module.modules_to_save[copies[0]] if is_on else module.original_module
    elif hasattr(module, "base_layer"):
        module = _merge(
            module, path, values or uses[id(getattr(module.base_layer, "weight", 0))] > 1
        )
    elif hasattr(module, "adapter_layer_names"):
        raise PydistError(f"cannot merge {path}, a {type(module).__name__}")
    for name, child in module.named_children():
        setattr(module, name, _plain(child, f"{path}.{name}".lstrip("."), values, uses))
    return module


def with_adapters_merged(weights: Weights | None, *, values: bool = True) -> Weights | None:
    """Collective if adapters are sharded. Without `values`, it only serves to read a layout off."""
    if not isinstance(weights, nn.Module) or not has_adapters(weights):
        return weights
    weights.state_dict()  # FSDP2 then puts its shards back in place of what it had gathered.
    twin = skeleton_of(weights, keep_tensors=True)
    kinds = {str(getattr(c.peft_type, "value", c.peft_type)) for c in twin.peft_config.values()}
    if others := kinds - {"LORA"}:
        raise PydistError(f"cannot merge adapters of type {some(sorted(others))}; only LoRA")
    twin = twin.get_base_model() if hasattr(twin, "get_base_model") else twin
    vars(twin).pop("peft_config", None)
    vars(twin).pop("_hf_peft_config_loaded", None)
    # An adapter on a tied weight unties it, which the layout must show.
    uses = Counter(id(p) for _, p in twin.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        plain: nn.Module = _plain(twin, "", values, uses)
    return plain
