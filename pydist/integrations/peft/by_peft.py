"""Any other adapter is merged by peft itself, in a whole copy of one layer."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist._warnings import warn
from pydist.core.errors import PydistError
from pydist.integrations.torch.dtensor import whole
from pydist.weights.binding.modules import skeleton_of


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
