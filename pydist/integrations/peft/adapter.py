"""A peft model's LoRA by itself: its live tensors, under the names that peft stores them by."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.adapter import ADAPTER_PREFIX, AdaptedWeight, AdapterSpec
from pydist.core.models.names import SkipPatterns
from pydist.integrations.peft import lora
from pydist.integrations.transformers.same_function import config_text
from pydist.weights.binding.binding import entries_of
from pydist.weights.binding.modules import (
    has_adapters,
    names_without_wrappers,
    pretrained_in,
    skeleton_of,
    stages_of,
    unwrapped,
)

_WAY_OUT = "use lora='merge'"
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base's weights as they were."""


class LoraAdapter(Mapping[str, Tensor]):
    """An adapter's tensors, with its description. Only a Megatron model's have names of its own.

    Attributes:
        spec: The description.
        scales: The scale that each B has now, by its name here. A trainer may change it.
        stored_scales: The same, as `spec` has them.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        spec: AdapterSpec,
        scales: Mapping[str, float] | None = None,
        stored_scales: Mapping[str, float] | None = None,
    ) -> None:
        self._tensors = tensors
        self.spec = spec
        self.stored_scales = spec.scales if stored_scales is None else stored_scales
        self.scales = self.stored_scales if scales is None else scales

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class PeftAdapterReader:
    """Finds a peft model's active LoRA once, and then reads it afresh at each step.

    Args:
        model: A model with adapters, in any wrappers.
        skip: The trained tensors outside the adapter that are meant to be left out.
    """

    def __init__(self, model: object, skip: SkipPatterns) -> None:
        if not isinstance(model, nn.Module) or not has_adapters(model):
            raise PydistError(
                f"lora='adapter' needs a model that has a LoRA, and this {type(model).__name__} "
                "has none; pass what get_peft_model returns"
            )
        self._model = model
        self._skip = skip

        # peft finds its tensors by the paths of their modules, so it gets a copy with no wrappers.
        bare = skeleton_of(model, lambda tensor: tensor)
        self.name = _active_adapter(bare)
        """peft's name for the adapter."""
        entries = entries_of(model)
        self._entry_count = len(entries)
        self.keys = _keys_by_stored_name(bare, self.name, names_without_wrappers(model, entries))
        """Each tensor's key in the model's state dict, by its stored name."""

        adapter_keys = set(self.keys.values())
        self._other_keys = [key for key in entries if key not in adapter_keys]
        self._layers: dict[str, Any] = {}
        """The user's own layer for each B, which knows the scale of the moment."""
        self.spec = self._describe(bare)

    def _describe(self, bare: Any) -> AdapterSpec:
        config = bare.peft_config[self.name]
        weights = []
        unusual_layers = []
        layers = (_lora_layers(stage, self.name) for stage in stages_of(self._model))
        for path, layer in chain.from_iterable(layers):
            if not lora.is_plain_wrapper(layer):
                unusual_layers.append(path)
                continue
            weight = _adapted_weight(path, layer, self.name)
            weights.append(weight)
            self._layers[weight.b] = layer

        factor_names = {name for weight in weights for name in (weight.a, weight.b)}
        others = [name for name in self.keys if name not in factor_names]
        beyond_lora = None
        if unusual_layers:
            beyond_lora = f"{abbreviate(unusual_layers, 3)} is a variant of LoRA, such as DoRA"
        elif others:
            beyond_lora = f"it also trains {abbreviate(others, 3)}"
        elif config.init_lora_weights not in _STARTS_THAT_KEEP_THE_BASE:
            beyond_lora = f"init_lora_weights={config.init_lora_weights!r} has changed its base"
        elif config.layer_replication:
            beyond_lora = "layer_replication has changed its base"

        base = bare.get_base_model() if hasattr(bare, "get_base_model") else bare
        pretrained = pretrained_in(base)
        return AdapterSpec(
            config_json=_config_json(config),
            base_config_json=None if pretrained is None else config_text(pretrained.config),
            weights=tuple(weights),
            beyond_lora=beyond_lora,
        )

    def read(self) -> LoraAdapter:
        """The adapter as it is now. A model that is no longer its base plus this one is refused."""
        entries = entries_of(self._model)
        if len(entries) != self._entry_count or any(
            key not in entries for key in self.keys.values()
        ):
            raise PydistError(
                "the model has gained or lost adapters or layers since pydist took it in; "
                "take it in again"
            )
        self._require_frozen_base(entries)
        tensors = {name: entries[key] for name, key in self.keys.items()}
        scales = {name: self._scale_of(layer) for name, layer in self._layers.items()}
        return LoraAdapter(tensors, self.spec, scales)

    def _scale_of(self, layer: Any) -> float:
        active = layer.active_adapters
        if active != [self.name]:
            raise PydistError(
                f"the active adapter was {self.name!r} when pydist took the model in, and is now "
                f"{abbreviate(active) or 'none'}; call set_adapter({self.name!r}), or {_WAY_OUT}"
            )
        return 0.0 if layer.disable_adapters else float(layer.scaling[self.name])

    def _require_frozen_base(self, entries: Mapping[str, Any]) -> None:
        trained = [
            key
            for key in self._other_keys
            if getattr(entries.get(key), "requires_grad", False) and not self._skip.matches(key)
        ]
        if not trained:
            return
        # A tied tensor has several keys, of which peft stores only one.
        stored_ids = {id(entries[key]) for key in self.keys.values()}
        refuse_trained_base([key for key in trained if id(entries[key]) not in stored_ids])


def refuse_trained_base(trained: Sequence[str]) -> None:
    """Refuse the tensors, if there are any, that are trained beside an adapter."""
    if trained:
        raise PydistError(
            f"{abbreviate(trained, 3)} is trained and is no part of the adapter, so it would "
            f"be lost; freeze it, name it in skip=, or {_WAY_OUT}"
        )


def _active_adapter(model: Any) -> str:
    """The name of the one LoRA that a model computes with."""
    # This is a property of peft's model, and a method of a transformers model.
    active = model.active_adapters
    names: list[str] = active() if callable(active) else active
    if len(names) != 1:
        raise PydistError(
            f"lora='adapter' needs one active adapter, and the model has {len(names)}; "
            f"call set_adapter, or {_WAY_OUT}"
        )
    config = model.peft_config[names[0]]
    if config.peft_type != "LORA":
        raise PydistError(f"lora='adapter' is for LoRA, not a {type(config).__name__}; {_WAY_OUT}")
    return names[0]


def _stored_name(name: str) -> str:
    """transformers' `add_adapter` wraps nothing around the model, but stores the same names."""
    return name if name.startswith(ADAPTER_PREFIX) else ADAPTER_PREFIX + name


def _keys_by_stored_name(bare: Any, adapter: str, plain_names: Mapping[str, str]) -> dict[str, str]:
    """Ask peft what it would store, of a state dict whose values are the live keys."""
    from peft import get_peft_model_state_dict

    keys_by_plain_name = {plain: key for key, plain in plain_names.items()}
    stored = get_peft_model_state_dict(
        bare, keys_by_plain_name, adapter, save_embedding_layers=False
    )
    # For a buffer that no state dict has, peft gives a tensor of its own.
    return {_stored_name(name): key for name, key in stored.items() if isinstance(key, str)}


def _lora_layers(module: nn.Module, adapter: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """The layers that have a part of an adapter, each with its path as that is without wrappers."""
    module = unwrapped(module)
    if "base_layer" in module._modules and adapter in getattr(module, "r", ()):
        yield path, module
    for name, child in module.named_children():
        yield from _lora_layers(child, adapter, f"{path}.{name}" if path else name)


def _adapted_weight(path: str, layer: Any, adapter: str) -> AdaptedWeight:
    stored_path = _stored_name(path)
    if adapter in layer.lora_A:
        a, b = f"{stored_path}.lora_A.weight", f"{stored_path}.lora_B.weight"
    else:
        a, b = f"{stored_path}.lora_embedding_A", f"{stored_path}.lora_embedding_B"

    # Where several parameters of one module are adapted, each wrapper is the next one's base.
    module_path = stored_path.removeprefix(ADAPTER_PREFIX).replace(".base_layer", "")
    factors = lora.factors_of(layer, adapter)
    return AdaptedWeight(
        weight=f"{module_path}.{lora.adapted_key(layer)}",
        a=a,
        b=b,
        rank=layer.r[adapter],
        scale=layer.scaling[adapter],
        experts=factors.experts,
        is_transposed=factors.is_transposed,
    )


def _config_json(config: Any) -> str:
    """What peft's `save_pretrained` writes to adapter_config.json."""
    values = config.to_dict() | {"inference_mode": True}
    # peft keeps names in sets, whose order differs from one process to the next.
    return json.dumps(values, indent=2, sort_keys=True, default=sorted)
