"""Every built-in table, by the `model_type` of its config."""

from pydist.core.models.families import gpt2, llama, mistral, qwen

BUILTIN = llama.TABLES | mistral.TABLES | qwen.TABLES | gpt2.TABLES
