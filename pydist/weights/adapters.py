"""What stands for a model that has a LoRA: the merged model, or the adapter alone.

A `ShardedModel` reads its weights through a `WeightsView` at each step.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.adapter import LoraMode
from pydist.core.models.names import SkipPatterns
from pydist.integrations.megatron import lora as bridge_lora
from pydist.integrations.peft.adapter import LoraAdapter, PeftAdapterReader
from pydist.integrations.peft.merging import MergedWeights, with_adapters_merged
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import has_adapters


class WeightsView(Protocol):
    """A user's weights, in the form in which they are to be sent or stored."""

    def __call__(self, *, values: bool) -> Weights | None:
        """Without `values`, the result may have only shapes and placements."""


class _MergedView:
    """A module with any adapters merged. It may get its first one after it has come in."""

    def __init__(self, model: nn.Module, staging_bytes: int) -> None:
        self._model = model
        self._staging_bytes = staging_bytes
        self._merged = MergedWeights(model, staging_bytes)

    def __call__(self, *, values: bool) -> Weights | None:
        if values and has_adapters(self._model):
            return self._merged.read()
        return with_adapters_merged(self._model, self._staging_bytes, values=False)


def view_of(
    weights: Weights | None, lora: LoraMode | None, skip: SkipPatterns, staging_bytes: int
) -> WeightsView:
    """The view that `lora` asks for. With None, a peft model is a module like any other."""
    if lora == "merge" and isinstance(weights, nn.Module) and bridge_lora.has_lora(weights):
        return lambda *, values: (
            bridge_lora.merged(weights, staging_bytes) if values else bridge_lora.base_of(weights)
        )
    if lora == "merge" and isinstance(weights, nn.Module):
        return _MergedView(weights, staging_bytes)
    if lora == "adapter" and weights is not None and not isinstance(weights, LoraAdapter):
        reader = PeftAdapterReader(weights, skip)
        return lambda *, values: reader.read()
    return lambda *, values: weights


def require_same_scales(adapter: LoraAdapter) -> None:
    """Refuse an adapter whose scales are no longer those that are stored beside its tensors."""
    stored = adapter.stored_scales
    changed = [name for name, scale in adapter.scales.items() if scale != stored[name]]
    if changed:
        raise PydistError(
            f"{abbreviate(changed, 3)} has been disabled or scaled anew since pydist took the "
            "model in; take it in again, or make this call outside disable_adapter()"
        )


class ScaleFolder:
    """Multiplies each B by its scale, so that an engine can serve the adapter at scale 1.

    The products keep their memory from step to step, and so look to a plan like live weights.
    """

    def __init__(self) -> None:
        self._products: dict[str, Tensor] = {}

    @torch.no_grad()
    def fold(self, shards: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[str, Tensor]:
        """This rank's shards by name, with the products in place of the Bs."""
        folded = dict(shards)
        for name, scale in scales.items():
            shard = shards.get(name)
            if shard is None or scale == 1:
                continue
            product = self._products.get(name)
            if product is None or product.device != shard.device:
                with torch.inference_mode(False):
                    product = self._products[name] = torch.empty_like(shard, requires_grad=False)
            folded[name] = torch.mul(shard, scale, out=product)
        return folded
