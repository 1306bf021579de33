"""A LoRA adapter as plain data: which weights it changes, by which tensors, and how strongly.

An adapter changes a weight by `scale * B @ A`. Its tensors are named and shaped as peft's
`save_pretrained` writes them, whichever library trains it.
"""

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
