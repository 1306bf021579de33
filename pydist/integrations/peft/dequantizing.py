"""A quantised base, as in QLoRA, is sent as the weights that it computes with.

peft's own merge rounds the sum to the base's few levels again, which loses most of a small step.
"""

import copy
import re
import sys
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pydist._warnings import warn
from pydist.core.errors import PydistError
from pydist.integrations.torch.dtensor import whole


def is_quantized(module: Any) -> bool:
    library = type(module._parameters.get("weight")).__module__.partition(".")[0]
    is_bitsandbytes = any(x.__module__ == "bitsandbytes.nn.modules" for x in type(module).__mro__)
    return isinstance(module, nn.Linear) and (is_bitsandbytes or library == "torchao")


def _gathered(module: Any, path: str) -> Any:
    """FSDP2 shards a 4-bit layer's codes as if they were floats. The layer keeps the scales."""
    if not isinstance(module.weight, DTensor):
        return module
    if (state := getattr(module, "quant_state", None)) is None:
        raise PydistError(f"{path} is sharded, and only a 4-bit base can be dequantised then")
    from bitsandbytes.nn.modules import Params4bit

    twin = copy.copy(module)
    codes = Params4bit(whole(module.weight), False, state, bnb_quantized=True)
    twin._parameters = {"weight": codes, "bias": None}
    return twin


def _linear(module: Any, path: str) -> nn.Module:
    from peft.utils.integrations import dequantize_module_weight

    warn(
        "the quantised base is dequantised for each update, which is slower",
        RuntimeWarning,
        once=True,
    )
    linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    own = copy.deepcopy(_gathered(module, path))  # peft changes the layer that it reads.
    values: Tensor = dequantize_module_weight(own)
    if isinstance(stored := module.weight, DTensor):
        mesh, places = stored.device_mesh, stored.placements
        values = distribute_tensor(values, mesh, places, src_data_rank=None).clone()
    linear.weight = nn.Parameter(values, False)
    linear.bias = module.bias
    return linear


def dequantized(module: Any, path: str) -> Any:
    """A linear layer, or an adapter around one, as it would be on a plain base."""
    if is_quantized(module):
        return _linear(module, path)
    if (base := module._modules.get("base_layer")) is not None and is_quantized(base):
        module.base_layer, module.quantization_backend = _linear(base, path), None
        layers = sys.modules[f"{type(module).__module__.rpartition('.')[0]}.layer"]
        module.__class__ = getattr(
            layers, re.sub("^TorchaoLora|4bit|8bitLt", "", type(module).__name__)
        )
        vars(module).setdefault("fan_in_fan_out", False)
    return module


def forget_quantization(model: Any) -> None:
    """Of a copy of a transformers model, whose tensors then get their usual stored names."""
    method = getattr(model, "quantization_method", None)
    if method in ("bitsandbytes", "torchao"):
        model.config = copy.copy(model.config)
        del model.config.quantization_config
        for name in ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"):
            vars(model).pop(name, None)
