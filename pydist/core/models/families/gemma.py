"""Gemma-3's language model."""

from pydist.core.models.families import blocks

_NORMS: blocks.Block = {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "attention_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}
TABLES: blocks.Tables = {
    "gemma3_text": {
        "modules": blocks.decoder(blocks.ATTENTION, blocks.QK_NORMS, blocks.MLP, _NORMS),
        "biases": blocks.ATTENTION_BIASES,
        "zero_centered_norms": True,
        "config_defaults": {
            "head_dim": 256,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "vocab_size": 262_208,
        },
    },
}
