"""The private names that pydist uses of peft and bitsandbytes, and the versions tested."""

from pydist.integrations.compat import Library

LORA_LAYERS = "peft.tuners.lora.layer"
DEQUANTIZE = "peft.utils.integrations:dequantize_module_weight"

PEFT = Library(
    "peft",
    tested=("0.22", "0.22"),
    names=(
        DEQUANTIZE,
        f"{LORA_LAYERS}:Embedding",
        f"{LORA_LAYERS}:Linear.lora_bias",
        f"{LORA_LAYERS}:Linear.lora_variant",
        f"{LORA_LAYERS}:ParamWrapper._did_swap_in_out_features",
        f"{LORA_LAYERS}:ParamWrapper.num_experts",
        f"{LORA_LAYERS}:ParamWrapper.parameter_name",
    ),
)

PARAMS_4BIT = "bitsandbytes.nn.modules:Params4bit"
BITSANDBYTES = Library("bitsandbytes", tested=("0.51", "0.51"), names=(PARAMS_4BIT,))
