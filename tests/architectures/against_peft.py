"""What is sent of each peft method, option and quantised base, against peft itself.

python -m tests.architectures.against_peft [CASE ...]
"""

import copy
import sys
import tempfile
import warnings
from importlib import import_module

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import pydist
from pydist.integrations.peft.merging import with_adapters_merged
from pydist.integrations.torch.dtensor import whole
from tests import ranks
from tests.architectures.sweep import by_the_library, sweep
from tests.models import config, transformers_model

TOKENS = torch.arange(3, 12)[None]
SOME = {"target_modules": ["q_proj", "o_proj", "down_proj"]}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
NEEDED = {
    "ADALORA": SOME | {"total_step": 9},
    "ADAMSS": SOME | {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "C3A": SOME | {"block_size": 8},
    "CARTRIDGE": PROMPT,
    "CPT": PROMPT | {"cpt_token_ids": [1, 2]},
    "FOURIERFT": SOME | {"n_frequency": 50},
    "IA3": SOME | {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": SOME | {"r": 8},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": SOME | {"r": 4},
    "SHADOW": {},
    "SHIRA": SOME | {"r": 4},
    "TRAINABLE_TOKENS": {"token_indices": [4, 5]},
    "VBLORA": SOME | {"vector_length": 8},
    "WAVEFT": SOME | {"n_frequency": 50},
    "XLORA": {"task_type": "CAUSAL_LM", "hidden_size": 64},
}
ACROSS_LAYERS = ("TINYLORA", "UNILORA", "VBLORA")
"""Their layers share parameters, which FSDP2 allows only within one group."""
TIED = {"tie_word_embeddings": True}
LORA = {
    "rslora": ({}, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": ({}, SOME | {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"o_proj": 1}}),
    "ends": ({}, ENDS),
    "tied-ends": (TIED, ENDS | {"ensure_weight_tying": True}),
    "untying": (TIED, {"target_modules": ["lm_head"]}),
    "saved-head": ({}, SOME | {"modules_to_save": ["lm_head", "norm"]}),
    "saved-tied": (TIED, SOME | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ({}, SOME | {"trainable_token_indices": [4, 5]}),
    "tied-tokens": (TIED, SOME | {"trainable_token_indices": [4, 5]}),
    "conv1d": ({"model_type": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "experts": ({"model_type": "qwen3_moe"}, {"target_modules": "all-linear"}),
    "mixtral": ({"model_type": "mixtral"}, {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "transposed-experts": (
        {"model_type": "gpt_oss", "num_local_experts": 4},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "parameter": ({}, {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    "biases": ({}, SOME | {"bias": "all"}),
    "adapter-bias": ({}, {"target_modules": ["q_proj"], "lora_bias": True}),
    "dora": ({}, SOME | {"use_dora": True}),
    "dora-embedding": ({}, ENDS | {"use_dora": True}),
    "pissa": ({}, SOME | {"init_lora_weights": "pissa"}),
    "olora": ({}, SOME | {"init_lora_weights": "olora"}),
    "alora": ({}, SOME | {"alora_invocation_tokens": [4], "task_type": "CAUSAL_LM"}),
    "velora": ({}, SOME | {"velora_config": {}}),
    "monteclora": ({}, SOME | {"monteclora_config": {}}),
    "kasa": ({}, SOME | {"kasa_config": {}}),
    "bdlora": (
        {},
        SOME | {"use_bdlora": {"target_modules_bd_a": ["o_proj"], "match_strict": False}},
    ),
}
BASES = {
    "nf4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "nf4-in-floats": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
    ),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(
        import_module("torchao.quantization").Int8WeightOnlyConfig()
    ),
}
METHODS = {kind.value: its for kind, its in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
ON_BASES = [
    "LORA",
    "LORA/dora",
    "ADALORA",
    "HIRA",
    "IA3",
    "MISS",
    "OFT",
    "RANDLORA",
    "ROAD",
    "VERA",
]
CASES = [
    *METHODS,
    *(f"LORA/{name}" for name in LORA),
    *(f"{case}@{base}" for base in ("nf4", "int8") for case in ON_BASES),
    "LORA@torchao",
]


def adapted(case, folder=None):
    """After training, so that no adapter is the identity."""
    case, _, quantization = case.partition("@")
    method, _, variant = case.partition("/")
    changes, options = LORA[variant] if variant else ({}, NEEDED.get(method, SOME))
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "head_dim": 8,
        "num_key_value_heads": 8,
        "pad_token_id": 0,
    }
    sizes = {} if changes.get("model_type") == "gpt2" else sizes | {"tie_word_embeddings": False}
    model = transformers_model(
        config(
            **sizes | changes,
            attention_bias=method == "BEFT" or "bias" in variant,
            mlp_bias=method == "BEFT",
        )
    )
    if quantization:
        model.config.save_pretrained(folder)  # The model's own method writes only on rank 0.
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        model = type(model).from_pretrained(folder, quantization_config=BASES[quantization]())
        for layer in model.modules():  # That kernel is for inference, and repacks with a loss.
            layer.support_avx512bf16_for_cpu = False
    model = peft.get_peft_model(model, METHODS[method](**copy.deepcopy(options))).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += (0.3 if quantization else 0.03) * torch.randn_like(parameter)
    return model


@torch.no_grad()
def logprobs(model):
    return model(input_ids=TOKENS).logits.float().log_softmax(-1)


def sent(model):
    return {name: whole(x) for name, x in with_adapters_merged(model, 4096).state_dict().items()}


def under_fsdp2(rank, cases):
    """Returns those that FSDP2 itself cannot shard."""
    warnings.simplefilter("ignore")
    refused = []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            wanted, model = sent(adapted(case, f"{folder}/a")), adapted(case, f"{folder}/b")
        try:
            for layer in model.modules():
                if type(layer).__name__.endswith("DecoderLayer") and case not in ACROSS_LAYERS:
                    fully_shard(layer)
            fully_shard(model)
        except (ValueError, NotImplementedError, AssertionError):
            refused.append(case)
            continue
        torch.testing.assert_close(sent(model), wanted)
    return refused


def check(case, folder):
    model = by_the_library(adapted, case, folder)
    by_the_library(logprobs, model)  # Some fail only in a second pass.
    wanted = by_the_library(logprobs, model)
    before = {name: x.clone() for name, x in model.named_parameters() if "@" not in case}
    try:
        ours = with_adapters_merged(model, 4096)
    except pydist.PydistError as error:
        by_the_library(lambda: model.merge_and_unload())
        raise AssertionError("peft merges it") from error
    assert all(x.equal(model.get_parameter(name)) for name, x in before.items())
    assert logprobs(model).equal(wanted)
    shell = with_adapters_merged(model, values=False)
    assert pydist.layout_of(shell) == pydist.layout_of(ours)
    if "@" in case:  # Its kernels round the activations, and peft's merge rounds the weights again.
        with model.disable_adapter():
            effect = (logprobs(model) - wanted).norm()
        error = (logprobs(ours) - wanted).norm()
        assert error < 0.3 * effect, (error, effect)
        return None
    theirs = by_the_library(adapted(case).merge_and_unload)
    if not torch.allclose(logprobs(theirs), wanted, atol=1e-3):
        torch.testing.assert_close(logprobs(ours), wanted, atol=1e-3, rtol=0)
        return "(peft's own merge changes the output, and this does not)"
    torch.testing.assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert pydist.layout_of(ours).model.tied == pydist.layout_of(theirs).model.tied
    return None


def check_sharded_too(case, folder):
    note = check(case, folder)
    if "@" not in case and any(ranks.run(2, under_fsdp2, [case])):
        return f"{note or ''} (FSDP2 does not take it)"
    return note


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(sweep(check_sharded_too, CASES))
