"""The names of tensors in published checkpoints, where `save_pretrained` writes other ones.

transformers renames a published checkpoint's tensors as it loads them, and reverses that to save.
For some models the way back does not lead to where it began. It reads both forms, but an engine
knows only the published one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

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


def as_published(model_type: str, tensors: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """The tensors, each under the name that it has in the model's published checkpoint."""
    renamings = _RENAMINGS.get(model_type, ())
    for name, tensor in tensors:
        for pattern, replacement in renamings:
            name = pattern.sub(replacement, name)
        yield name, tensor
