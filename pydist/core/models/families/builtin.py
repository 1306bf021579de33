"""Every built-in table, by the `model_type` of its config."""

from pydist.core.models.families import deepseek, gemma, glm, gpt2, llama, mistral, phi, qwen

BUILTIN = {
    name: table
    for file in (llama, mistral, qwen, deepseek, glm, gemma, phi, gpt2)
    for name, table in file.TABLES.items()
}
