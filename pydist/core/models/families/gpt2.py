"""GPT-2."""

from pydist.core.models.families import blocks

_BIASED = ("attention_norm", "qkv", "attention_out", "mlp_norm", "up", "down", "final_norm")
TABLES: blocks.Tables = {
    "gpt2": {
        "modules": {
            "transformer.wte": "embedding",
            "transformer.wpe": "positions",
            "transformer.h.{layer}.ln_1": "attention_norm",
            "transformer.h.{layer}.attn.c_attn": "qkv",
            "transformer.h.{layer}.attn.c_proj": "attention_out",
            "transformer.h.{layer}.ln_2": "mlp_norm",
            "transformer.h.{layer}.mlp.c_fc": "up",
            "transformer.h.{layer}.mlp.c_proj": "down",
            "transformer.ln_f": "final_norm",
            "lm_head": "head",
        },
        "biases": dict.fromkeys(_BIASED, True),
        "config_keys": {
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        "config_defaults": {"tie_word_embeddings": True},
        "transposed": True,
        "vllm_ends_everywhere": True,
    },
}
