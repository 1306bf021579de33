"""The models that people train today: from transformers, into vLLM's classes for an NVIDIA card.

python -m tests.architectures.todays_models [CLASS ...]

Each is a tiny model in the form of its published checkpoint. An update through `connect_engines`
must leave both ranks of tp=2 as vLLM's own start on that checkpoint does, bit for bit.
"""

import json
import re
import sys
from functools import partial

import torch
import transformers
from safetensors.torch import save_file

from tests.architectures import tiny
from tests.architectures.forked_engine import check_update
from tests.architectures.nvidia import class_on_a_card
from tests.architectures.sweep import by_the_library, sweep

_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_ROUTING |= {"first_k_dense_replace": 1, "mlp_layer_types": ["dense", *["sparse"] * 3]}
_HYBRID = {"layer_types": [*["linear_attention"] * 3, "full_attention"]}
_KDA = {"head_dim": 128, "num_heads": 4, "short_conv_kernel_size": 4}
MODELS = {
    "Qwen3_5ForConditionalGeneration": _HYBRID,
    "Qwen3_5MoeForConditionalGeneration": _HYBRID,
    "Qwen4ExpForConditionalGeneration": _HYBRID
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "hc_lowrank": 32}
    | {"ple_layer_ids": [2], "ple_embed_dim": 128, "ngram_vocab_size_base": 500}
    | {"split_ngram_parts": 4, "eos_token_id": 2, "output_gate_type": "sigmoid"}
    | {"vision_config": {"deepstack_visual_indexes": []}},
    "Qwen3MoeForCausalLM": {},
    "Qwen3VLMoeForConditionalGeneration": {},
    "Qwen3NextForCausalLM": _HYBRID,
    "GlmMoeDsaForCausalLM": _ROUTING,
    "Glm5NextForConditionalGeneration": _ROUTING
    | _HYBRID
    | {"linear_num_heads": 4, "mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
    | {"num_nextn_predict_layers": 0},
    "Glm4MoeLiteForCausalLM": _ROUTING,
    "Glm4MoeForCausalLM": {},
    "NemotronHForCausalLM": {"n_groups": 2},
    "DeepseekV4ForCausalLM": {
        "head_dim": 512,
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 64,
        "layer_types": ["sliding_attention", "heavily_compressed_attention"]
        + ["compressed_sparse_attention"] * 2,
        "topk_method": "noaux_tc",
    },
    "DeepseekV32ForCausalLM": _ROUTING,
    "DeepseekV3ForCausalLM": {},
    "Kimi_K25ForConditionalGeneration": {
        "topk_method": "noaux_tc",
        "projection_hidden_size": 128,
        "tie_word_embeddings": False,
    },
    "KimiLinearForCausalLM": _HYBRID
    | _ROUTING
    | {"num_experts_per_token": 2, "mla_use_nope": True}
    | {"linear_attn_config": _KDA | {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}},
    "GptOssForCausalLM": {},
    "Gemma4ForConditionalGeneration": {
        "per_layer_config": {"3": {"head_dim": 64}},
        "vision_config": {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2},
    },
    "MiniMaxM2ForCausalLM": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "InklingForConditionalGeneration": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 32,
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "local_layer_ids": [0, 1, 2],
        "layer_types": [*["hybrid_sliding"] * 3, "hybrid"],
        "gate_activation": "sigmoid",
        "norm_after_topk": True,
        "use_embed_norm": True,
        "use_gate_bias": True,
        "use_global_scale": True,
        "q_bias": False,
        "o_bias": False,
        "final_logit_softcapping": None,
        "vision_config": {
            "patch_size": 4,
            "decoder_dmodel": 128,
            "n_channels": 1,
            "num_channels": 1,
        }
        | {"use_vision_norm": True, "vision_encoder_type": "hmlp"},
        "audio_config": {"decoder_dmodel": 128, "audio_mode": "dmel", "use_audio_norm": True},
    },
}
"""What a published config has that the shrunk default lacks, by the class in transformers."""

_IN_VLLM = {"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}
_PUBLISHED_NAMES = {
    "DeepseekV4ForCausalLM": {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "Kimi_K25ForConditionalGeneration": {
        r"^model\.": "",
        r"\.encoder\.patch_embed\.": ".patch_embed.",
        r"\.model\.blocks\.": ".model.layers.",
    },
    "KimiLinearForCausalLM": {r"\.block_sparse_moe\.(?=\w+_proj\.)": ".mlp."},
}
"""Where published files differ from what `save_pretrained` writes. Both libraries load them."""


def write_published(name, folder):
    """Returns the checkpoint's config and its tensors."""
    tensors = tiny.write_checkpoint(name, folder, **MODELS[name])
    for pattern, replacement in _PUBLISHED_NAMES.get(name, {}).items():
        tensors = {re.sub(pattern, replacement, key): x for key, x in tensors.items()}
    for key in tensors:
        if key.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts.
            tensors[key].random_(4)
    config = json.loads((folder / "config.json").read_text())
    language_config = config.get("text_config") or config
    for key in MODELS[name].keys() - language_config.keys() - config.keys():
        language_config[key] = MODELS[name][key]
    config["architectures"] = [_IN_VLLM.get(name, name)]
    save(folder, config, tensors)
    return config, tensors


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def older(tensors):
    """Other values for every weight."""
    return {key: x + 0.5 if x.is_floating_point() else x.flip(0) for key, x in tensors.items()}


def pretrained(name, folder):
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    assert not report["unexpected_keys"], report
    return model


def from_config(name, folder):
    """Such a model does not know how its checkpoint named the tensors."""
    loaded = pretrained(name, folder)
    model = type(loaded)._from_config(loaded.config)
    model.load_state_dict(loaded.state_dict())
    return model


def check(name, folder):
    """Returns the class that vLLM has built."""
    torch.set_num_threads(1)
    old, new = folder / "old", folder / "new"
    config, tensors = by_the_library(write_published, name, new)
    save(old, config, older(tensors))
    kind = by_the_library(class_on_a_card, config["architectures"][0])
    has_experts = any(".experts." in key for key in tensors)
    check_update(old, new, partial(pretrained, name, new))
    check_update(old, new, partial(pretrained, name, new), by_layers=True)
    built = check_update(old, new, partial(from_config, name, new), expert_parallel=has_experts)
    assert built == [f"{kind.__module__}.{kind.__name__}"]
    return built[0]


if __name__ == "__main__":
    sys.exit(sweep(check, MODELS))
