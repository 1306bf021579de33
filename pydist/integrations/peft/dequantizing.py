"""A quantised base, as in QLoRA, is sent as the weights that it computes with.

peft's own merge rounds the sum to the base's few levels again, which loses most of a small step.
"""

import copy
import re
import sys
from typing import Any

from torch import Tensor, nn

from pydist._warnings import warn
from pydist.core.errors import PydistError
from pydist.integrations.peft.compat import BITSANDBYTES, DEQUANTIZE, PARAMS_4BIT, PEFT
from pydist.integrations.torch.dtensor import is_sharded, sharded_like, whole

_QUANTIZED_IN_CLASS_NAME = "^TorchaoLora|4bit|8bitLt"
"""What peft adds to the name of a plain layer's class, as in Linear4bit, for a quantised base."""
_QUANTIZATION_ATTRIBUTES = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "_weight_conversions",
)


def is_quantized(module: Any) -> bool:
    """Whether a module is a linear layer that bitsandbytes or torchao has quantised."""
    if not isinstance(module, nn.Linear):
        return False
    # bitsandbytes has classes of layers, and torchao has classes of weights.
    if any(kind.__module__ == "bitsandbytes.nn.modules" for kind in type(module).__mro__):
        return True
    weight_class = type(module._parameters.get("weight"))
    return weight_class.__module__.partition(".")[0] == "torchao"


def dequantized(module: Any, path: str) -> Any:
    """A linear layer, or an adapter around one, as it would be on a plain base.

    `module` is a copy, which this may change. Any other module is returned as it is.
    """
    if is_quantized(module):
        return _plain_linear(module, path)
    base = module._modules.get("base_layer")
    if not is_quantized(base):
        return module

    module.base_layer = _plain_linear(base, path)
    module.quantization_backend = None
    # Each of peft's methods keeps its plain layers in a module called `layer`.
    method_package = type(module).__module__.rpartition(".")[0]
    plain_name = re.sub(_QUANTIZED_IN_CLASS_NAME, "", type(module).__name__)
    module.__class__ = getattr(sys.modules[f"{method_package}.layer"], plain_name)
    vars(module).setdefault("fan_in_fan_out", False)
    return module


def _plain_linear(module: Any, path: str) -> nn.Module:
    """A plain linear layer with the values of a quantised one, sharded as that is."""
    dequantize_module_weight = PEFT.get(DEQUANTIZE)
    warn(
        "the quantised base is dequantised for each update, which is slower",
        RuntimeWarning,
        once=True,
    )
    linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    # peft changes the layer that it reads, so it gets a copy.
    values: Tensor = dequantize_module_weight(copy.deepcopy(_gathered(module, path)))
    linear.weight = sharded_like(values, module.weight)
    linear.bias = module.bias
    return linear


def _gathered(module: Any, path: str) -> Any:
    """A quantised layer with its whole weight. Collective if that is sharded.

    FSDP and ZeRO shard a 4-bit layer's codes as if they were floats. The layer keeps the scales.
    """
    if not is_sharded(module.weight):
        return module
    quant_state = getattr(module, "quant_state", None)
    if quant_state is None:
        raise PydistError(f"{path} is sharded, and only a 4-bit base can be dequantised then")

    params_4bit = BITSANDBYTES.get(PARAMS_4BIT)
    codes = params_4bit(whole(module.weight), False, quant_state, bnb_quantized=True)
    gathered = copy.copy(module)
    gathered._parameters = {"weight": codes, "bias": None}
    return gathered


def forget_quantization(model: Any) -> None:
    """Make a copy of a transformers model plain, so that its tensors get their usual names."""
    if getattr(model, "quantization_method", None) not in ("bitsandbytes", "torchao"):
        return
    model.config = copy.copy(model.config)
    del model.config.quantization_config
    for name in _QUANTIZATION_ATTRIBUTES:
        vars(model).pop(name, None)
