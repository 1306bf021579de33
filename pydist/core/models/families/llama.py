"""Llama."""

from pydist.core.models.families import blocks

TABLES: blocks.Tables = {
    "llama": {
        "modules": blocks.decoder(blocks.ATTENTION, blocks.MLP, blocks.NORMS),
        "biases": blocks.ATTENTION_BIASES | dict.fromkeys(blocks.MLP.values(), "mlp_bias"),
    },
}
