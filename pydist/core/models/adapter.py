"""A LoRA adapter as plain data: which weights it changes, by which tensors, and how strongly.

An adapter changes a weight by `scale * B @ A`. Its tensors are named and shaped as peft's
`save_pretrained` writes them, whichever library trains it.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias, get_args

from pydantic import Field

from pydist.core.errors import PydistError
from pydist.core.values import Degree, Frozen

LoraMode: TypeAlias = Literal["merge", "adapter"]
"""What stands for a model that has an adapter: the merged weights, or the adapter alone."""

ADAPTER_PREFIX = "base_model.model."
"""peft begins each stored name with this."""


def checked_lora_mode(lora: object) -> LoraMode:
    """The value of a user's `lora=` argument."""
    for mode in get_args(LoraMode):
        if lora == mode:
            return mode  # type: ignore[no-any-return]
    raise PydistError(f"lora must be 'merge' or 'adapter', not {lora!r:.60}")


class AdaptedWeight(Frozen):
    """One weight of the base, and the two factors that change it.

    A is stored as (experts * rank, in), one expert after another. B is stored as
    (out, rank * experts), with the experts interleaved.
    """

    weight: str
    """The weight's name in the transformers model, as in "model.layers.0.mlp.up_proj.weight"."""
    a: str
    b: str
    """`a` and `b` are the stored names of the factors."""
    rank: Degree
    scale: float = Field(allow_inf_nan=False)
    experts: Degree = 1
    """How many matrices the weight stacks."""
    is_transposed: bool = False
    """Whether each matrix of the weight is (in, out), as an embedding's is."""


class AdapterSpec(Frozen):
    """All that is known of an adapter, apart from its tensors' values."""

    config_json: str = Field(repr=False)
    """The contents of peft's adapter_config.json."""
    base_config_json: str | None = Field(default=None, repr=False)
    """The config of the model that it adapts."""
    weights: tuple[AdaptedWeight, ...] = Field(repr=False)
    beyond_lora: str | None = None
    """Why the factors on the original base do not give the trained model, or None if they do.
    peft can open such an adapter, and an engine cannot serve it."""

    @property
    def scales(self) -> dict[str, float]:
        """Each weight's scale, by the name of its B."""
        return {weight.b: weight.scale for weight in self.weights}


def adapted_linear(weight: str, rank: int, scale: float) -> AdaptedWeight:
    """A linear layer's weight, with the names by which peft stores its factors."""
    layer = ADAPTER_PREFIX + weight.removesuffix(".weight")
    a, b = f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"
    return AdaptedWeight(weight=weight, a=a, b=b, rank=rank, scale=scale)


def united_weights(parts: Iterable[Iterable[AdaptedWeight]]) -> tuple[AdaptedWeight, ...]:
    """The weights of a whole adapter, from those that several ranks have. They may overlap."""
    weights: dict[str, AdaptedWeight] = {}
    for part in parts:
        for weight in part:
            if weights.setdefault(weight.b, weight) != weight:
                raise PydistError(f"the ranks give {weight.b} different ranks or scales")
    return tuple(weights.values())


def peft_config_json(weights: Sequence[AdaptedWeight], base_names: Collection[str]) -> str:
    """An adapter_config.json for a LoRA of linear layers that another library has trained."""
    layers = {weight.weight.removesuffix(".weight"): weight for weight in weights}
    ranks = {layer: weight.rank for layer, weight in layers.items()}
    alphas = {layer: _alpha_of(weight) for layer, weight in layers.items()}
    usual_rank = Counter(ranks.values()).most_common(1)[0][0]
    usual_alpha = Counter(alphas.values()).most_common(1)[0][0]

    # A short name, such as "q_proj", stands for every layer that ends in it.
    others = {name.removesuffix(".weight") for name in base_names} - layers.keys()
    partly_adapted = {_short_name(layer) for layer in others}
    targets = {
        layer if _short_name(layer) in partly_adapted else _short_name(layer) for layer in layers
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "rank_pattern": {layer: rank for layer, rank in ranks.items() if rank != usual_rank},
        "alpha_pattern": {layer: alpha for layer, alpha in alphas.items() if alpha != usual_alpha},
        "target_modules": sorted(targets),
    }
    return json.dumps(config, indent=2, sort_keys=True)


def _alpha_of(weight: AdaptedWeight) -> float:
    """peft's scale is alpha / rank. A whole alpha is an int, as some readers demand."""
    alpha = weight.scale * weight.rank
    return round(alpha) if round(alpha) / weight.rank == weight.scale else alpha


def _short_name(layer: str) -> str:
    return layer.rpartition(".")[2]
