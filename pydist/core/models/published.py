"""The form of tensors in published checkpoints, where `save_pretrained` writes another.

transformers converts a published checkpoint's tensors as it loads them, and reverses that to save.
For some models the way back does not lead to where it began. It reads both forms, but an engine
knows only the published one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_RENAMINGS = {
    "deepseek_v4": (
        (re.compile(r"^model\."), ""),
        (re.compile(r"^embed_tokens\."), "embed."),
        (re.compile(r"^lm_head\."), "head."),
        (re.compile(r"^hc_head\.hc_"), "hc_head_"),
        (re.compile(r"\.attn\.norm\."), ".attn.kv_norm."),
    ),
    "kimi_k25": (
        (re.compile(r"^model\.(?=vision_tower|mm_projector)"), ""),
        (re.compile(r"^vision_tower\.encoder\.patch_embed\."), "vision_tower.patch_embed."),
        (re.compile(r"^language_model\.model\.blocks\."), "language_model.model.layers."),
    ),
    "kimi_linear": ((re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)"), ".mlp."),),
}
"""By the model's type. They apply in order, and leave a published name as it is."""


def _is_transposed(config: Any, name: str, tensor: Any) -> bool:
    """Whether a stack of Qwen3-VL's experts is the transpose of the published one.

    Only its shape tells, so nothing is said of a model in which either stack is square.
    """
    if config.model_type != "qwen3_vl_moe" or tensor.itemsize == 1:
        return False
    hidden = config.text_config.hidden_size
    inner = config.text_config.moe_intermediate_size
    if hidden in (inner, 2 * inner):
        return False
    live_shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
    return tuple(tensor.shape[1:]) == live_shapes.get(name.rpartition(".experts.")[2])


def as_published(config: Any, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A model's tensors as its published checkpoint has them. `config` is transformers'."""
    renamings = _RENAMINGS.get(config.model_type, ())
    for name, tensor in tensors:
        for pattern, replacement in renamings:
            name = pattern.sub(replacement, name)
        yield name, tensor.mT if _is_transposed(config, name, tensor) else tensor
