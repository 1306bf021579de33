"""The factors of a layer's experts as stacks, whichever way the trainer stores them.

peft adapts a stack of experts with one pair of factors, and usually has the gate and the up
projection in one stack. Megatron's trainers store a pair for each expert and projection. An
engine's loader takes only some of these forms, and only with every projection adapted.

Everything here only places elements, so that the tracer can follow it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pydist.core.errors import PydistError
from pydist.core.models.adapter import AdaptedWeight

_EXPERT_WEIGHT = re.compile(
    r"\.(?P<layer>\d+)\.(?:\w+\.)*experts\.(?:(?P<expert>\d+)\.)?"
    r"(?P<projection>gate_up_proj|gate_proj|up_proj|down_proj|w1|w2|w3)(?:\.weight)?$"
)
_INTERLEAVED_MODELS = ("gpt_oss",)
"""The kinds of model in which the rows of a fused projection alternate between gate and up."""
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Factors(NamedTuple):
    """A of shape (..., rank, in), and B of shape (..., out, rank)."""

    a: Tensor
    b: Tensor

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def with_rank(self, rank: int) -> "Factors":
        """The same product, from factors that are padded with zeros."""
        more = rank - self.rank
        return Factors(pad(self.a, (0, 0, 0, more)), pad(self.b, (0, more))) if more else self

    def zeros(self, inputs: int, outputs: int) -> "Factors":
        """Factors like these, for a projection of other sizes that is not adapted."""
        experts = self.a.shape[:-2]
        a = self.a.new_zeros(*experts, self.rank, inputs)
        return Factors(a, self.b.new_zeros(*experts, outputs, self.rank))


def is_of_experts(weight: AdaptedWeight) -> bool:
    return bool(_EXPERT_WEIGHT.search(weight.weight))


class LayerOfExperts:
    """The factors of one layer's experts.

    Args:
        weights: The layer's adapted weights.
        tensors: The adapter's tensors by their stored names.
        experts: How many experts the layer has in all.
        config: The engine's Hugging Face config of its text model.
        is_gated: Whether an expert has a gate projection beside its up projection.
    """

    def __init__(
        self,
        weights: Sequence[AdaptedWeight],
        tensors: Mapping[str, Tensor],
        experts: int,
        config: Any,
        *,
        is_gated: bool,
    ) -> None:
        self._is_interleaved = config.model_type in _INTERLEAVED_MODELS
        self._is_gated = is_gated
        self._stacks: dict[str, Factors] = {}
        singles: dict[str, dict[int, Factors]] = {}
        for weight in weights:
            match = _EXPERT_WEIGHT.search(weight.weight)
            assert match is not None
            projection = _PROJECTIONS.get(match["projection"], match["projection"])
            factors = Factors(tensors[weight.a], tensors[weight.b])
            if match["expert"]:
                singles.setdefault(projection, {})[int(match["expert"])] = factors
            elif weight.experts == experts:
                self._stacks[projection] = _unflattened(factors, experts)
            else:
                raise PydistError(
                    f"{weight.weight} has {weight.experts} experts, and the engine has {experts}"
                )
        for projection, by_expert in singles.items():
            self._stacks[projection] = _stacked(by_expert, experts)

        self._any = next(iter(self._stacks.values()))
        self._hidden, self._width = self._sizes()
        # Some models' experts work in a latent space that is narrower than the hidden states.
        if self._hidden not in (config.hidden_size, getattr(config, "moe_latent_size", None)):
            raise PydistError(
                f"the factors of {weights[0].weight} take each matrix as its transpose, or are "
                f"for a hidden size of {self._hidden}"
            )

    def _sizes(self) -> tuple[int, int]:
        """The model's hidden size, and an expert's."""
        projection, (a, b) = next(iter(self._stacks.items()))
        inputs, outputs = a.shape[-1], b.shape[-2]
        if projection == "down_proj":
            return outputs, inputs
        return inputs, outputs // 2 if projection == "gate_up_proj" else outputs

    @property
    def down(self) -> Factors:
        return self._stacks.get("down_proj") or self._any.zeros(self._width, self._hidden)

    @property
    def fused(self) -> Factors | None:
        """The gate and the up projection with one A, or None if each has its own."""
        if not self._is_gated:
            return self._one("up_proj")
        if "gate_proj" in self._stacks or "up_proj" in self._stacks:
            return None
        return self._stacks.get("gate_up_proj") or self._any.zeros(self._hidden, 2 * self._width)

    def apart(self) -> tuple[Factors, Factors]:
        """The gate and the up projection. Experts that have no gate give their up one twice."""
        fused = self.fused
        if fused is None:
            return self._one("gate_proj"), self._one("up_proj")
        if not self._is_gated:
            return fused, fused
        alternate_rows = fused.b[:, 0::2], fused.b[:, 1::2]
        gate, up = alternate_rows if self._is_interleaved else fused.b.chunk(2, 1)
        return Factors(fused.a, gate), Factors(fused.a, up)

    def _one(self, projection: str) -> Factors:
        return self._stacks.get(projection) or self._any.zeros(self._hidden, self._width)


def by_layer(weights: Sequence[AdaptedWeight]) -> dict[int, list[AdaptedWeight]]:
    """Those of the weights that are experts', by the number of their layer."""
    layers: dict[int, list[AdaptedWeight]] = {}
    for weight in weights:
        if match := _EXPERT_WEIGHT.search(weight.weight):
            layers.setdefault(int(match["layer"]), []).append(weight)
    return layers


def _unflattened(factors: Factors, experts: int) -> Factors:
    """peft's factors of a stack, which `AdaptedWeight` describes, with a dim for the experts."""
    a = factors.a.unflatten(0, (experts, -1))
    return Factors(a, factors.b.unflatten(1, (-1, experts)).permute(2, 0, 1))


def _stacked(by_expert: Mapping[int, Factors], experts: int) -> Factors:
    """One projection's factors for all experts. An expert that is not adapted gets zeros."""
    widest = max(by_expert.values(), key=lambda factors: factors.rank)
    absent = widest.zeros(widest.a.shape[1], widest.b.shape[0])
    each = [by_expert.get(expert, absent).with_rank(widest.rank) for expert in range(experts)]
    return Factors(torch.stack([a for a, _ in each]), torch.stack([b for _, b in each]))
