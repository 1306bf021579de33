"""Megatron-Bridge's LoRA by itself, as the adapter that peft would store for the same function."""

from collections.abc import Mapping

from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.factors import AdapterShard, LocalFactor, LocalLora, model_of_factors
from pydist.core.layouts.kinds.traced import Held, ShardMetadata
from pydist.core.layouts.layout import Layout
from pydist.core.models.adapter import AdaptedWeight, AdapterSpec, peft_config_json, united_weights
from pydist.core.models.names import SkipPatterns, is_prediction_layer
from pydist.integrations.megatron import lora as bridge_lora
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.lora import LiveLora
from pydist.integrations.peft.adapter import LoraAdapter, refuse_trained_base
from pydist.shell.collective import Collective
from pydist.weights.binding.liveness import require_gathered
from pydist.weights.tracing.shards import layout_of_shards


class MegatronAdapterReader:
    """Finds a Megatron model's LoRA once, and then reads it afresh at each step.

    Making one is collective. A pipeline stage may have no adapter, and a rank no model.

    Args:
        channel: The call that takes the model in.
        model: This rank's chunks, as one module.
        base: The layout of the model without its adapters.
        skip: The trained tensors outside the adapter that are meant to be left out.

    Attributes:
        spec: The whole adapter.
        layout: That of the factors, whose local names are the model's own.
    """

    def __init__(
        self, channel: Collective, model: nn.Module | None, base: Layout, skip: SkipPatterns
    ) -> None:
        self._model = model
        self._skip = skip
        self._loras: dict[str, LiveLora] = {}
        """One use of each B, by its name. It knows the scale of the moment."""
        self._stored_scales: dict[str, float] = {}
        self._factor_names: list[str] = []
        self._tensor_count = 0

        with channel.all_or_raise() as ballot:
            if base.model.config_json is None:
                raise PydistError(megatron.NEEDS_MODEL)
            local_loras = [] if model is None else self._find_loras(model)
            shard = AdapterShard(base, channel.rank, local_loras) if local_loras else None
            if shard:
                ballot.vote("weights", shard.weights)
                ballot.vote("dtype", local_loras[0].a.tensor.dtype)

        parts = ballot.values("weights", list[AdaptedWeight])
        dtypes = ballot.values("dtype", str)

        with channel.all_or_raise() as ballot:
            weights = united_weights(parts)
            if not weights:
                raise PydistError(
                    "lora='adapter' needs a model that has a LoRA, and this Megatron model has "
                    "none; apply Megatron-Bridge's LoRA to it first"
                )
            factors = model_of_factors(base.model, weights, dtypes[0])
            own_shard = shard.metadata(factors) if shard else None
            if own_shard:
                ballot.vote("shard", own_shard)
        shards = ballot.values("shard", ShardMetadata)
        self.layout = layout_of_shards(channel, factors, shards, own_shard)
        self.spec = AdapterSpec(
            config_json=peft_config_json(weights, base.model.shapes),
            base_config_json=base.model.config_json,
            weights=weights,
        )

    def _find_loras(self, model: nn.Module) -> list[LocalLora]:
        """Note the model's factors, and describe them. Prediction layers' are left out."""
        _require_fixed_routers(model)
        tensors = megatron.tensors_of(model)
        self._tensor_count = len(tensors)
        names = {id(tensor): name for name, tensor in tensors.items()}

        def local_factor(lora: LiveLora, factor: Tensor, fitting_rows: int) -> LocalFactor:
            held = Held(names[id(factor)], tuple(factor.shape), dtype_name(factor.dtype), ())
            return LocalFactor(held, lora.first_row(factor, fitting_rows))

        local_loras = []
        for lora in bridge_lora.loras_of(model):
            weight = names[id(lora.weight)]
            if is_prediction_layer(weight):
                continue
            a = local_factor(lora, lora.a, lora.rank)
            b = local_factor(lora, lora.b, len(lora.rows))
            local_loras.append(
                LocalLora(weight, lora.rows, lora.expert, a, b, lora.rank, lora.scale)
            )
            if b.tensor.name not in self._loras:
                self._loras[b.tensor.name] = lora
                self._stored_scales[b.tensor.name] = lora.scale
                self._factor_names += [a.tensor.name, b.tensor.name]
        return local_loras

    def read(self) -> LoraAdapter | None:
        """This rank's factors as they are now, or None if it has none."""
        if self._model is None:
            return None
        require_gathered(self._model, "source")
        tensors = megatron.tensors_of(self._model)
        if len(tensors) != self._tensor_count:
            raise PydistError(
                "the model has gained or lost adapters or layers since pydist took it in; "
                "take it in again"
            )
        factors = {name: tensors.pop(name) for name in self._factor_names}
        self._require_frozen(tensors)
        if not factors:
            return None
        scales = {name: lora.scale * lora.is_enabled for name, lora in self._loras.items()}
        return LoraAdapter(factors, self.spec, scales, self._stored_scales)

    def _require_frozen(self, base_tensors: Mapping[str, Tensor]) -> None:
        trained = [name for name, tensor in base_tensors.items() if tensor.requires_grad]
        trained = [name for name in trained if not is_prediction_layer(name)]
        refuse_trained_base([name for name in trained if not self._skip.matches(name)])


def _require_fixed_routers(model: nn.Module) -> None:
    """Refuse routers whose bias Megatron moves at each step, although no optimizer has it."""
    moving = [
        path
        for path, module in model.named_modules()
        if getattr(module, "enable_expert_bias", False)
        and not getattr(module, "frozen_expert_bias", False)
        and module.config.moe_router_bias_update_rate
    ]
    if moving:
        raise PydistError(
            f"Megatron changes the bias of {abbreviate(moving, 3)} at each step, and an adapter "
            "cannot carry that; set moe_router_bias_update_rate=0, or use lora='merge'"
        )
