"""A peft model as the plain model that computes the same. The user's model is not changed."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from pydist._warnings import warn
from pydist.copy.flat.params import place_of
from pydist.core.errors import PydistError
from pydist.core.planning.schedule import STAGING_BYTES
from pydist.integrations.peft import lora
from pydist.integrations.peft.dequantizing import dequantized, forget_quantization, is_quantized
from pydist.integrations.peft.lora import LoraMerge
from pydist.integrations.torch.dtensor import (
    is_sharded,
    local_tensor,
    placed_like,
    sharded_like,
    whole,
)
from pydist.integrations.torch.shard_views import trainers_own, view_origin, weight_key
from pydist.weights.binding.binding import Weights, entries_of
from pydist.weights.binding.entries import why_gathered
from pydist.weights.binding.liveness import refuse_placeholders
from pydist.weights.binding.modules import has_adapters, skeleton_of


def with_adapters_merged(
    weights: Weights | None, staging_bytes: int = STAGING_BYTES, *, values: bool = True
) -> Weights | None:
    """A plain model with a peft model's adapters in its weights. Collective if it is sharded.

    Args:
        weights: Anything other than a model with adapters is returned as it is.
        staging_bytes: The most memory that temporaries may take.
        values: Whether the merged weights must have their values. Without, the result only serves
            to read a layout off.
    """
    if not isinstance(weights, nn.Module) or not has_adapters(weights):
        return weights
    merger = _AdapterMerger(staging_bytes, values)
    plain = _plain_copy(weights, merger)
    merger.finish()
    return plain


class MergedWeights:
    """A peft model's merged tensors, step after step.

    To copy the model's tree takes longer than to merge it. So if it has only plain LoRA, the copy
    is made once, and again only when a tensor has been replaced or an adapter's settings changed.
    """

    def __init__(self, model: nn.Module, staging_bytes: int) -> None:
        self._model = model
        self._staging_bytes = staging_bytes
        self._recipe: _Recipe | None = None

    def read(self) -> dict[str, Any]:
        """The merged model's state dict. Collective if it is sharded."""
        entries = entries_of(self._model)
        recipe = self._recipe
        if recipe is None or not recipe.fits(entries):
            self._recipe = None
            merger = _AdapterMerger(self._staging_bytes, values=True)
            merged_entries = entries_of(_plain_copy(self._model, merger))
            recipe = _Recipe(self._model, entries, merged_entries, merger.pending)
            if merger.is_all_pending:
                self._recipe = recipe
        return recipe.merged_entries(entries, self._staging_bytes)


class _Recipe:
    """How a peft model's merged state dict is made, for as long as the model `fits`.

    It refers to a tensor by its *position* among the model's entries. A shard view that it kept
    would go on showing memory that the trainer has left, as when that offloads its weights.
    """

    def __init__(
        self,
        model: nn.Module,
        entries: Mapping[str, Any],
        merged_entries: Mapping[str, Any],
        pending: Sequence[tuple[LoraMerge, Tensor]],
    ) -> None:
        self._owners = list(map(trainers_own, entries.values()))
        self._layers: list[Any] = list(filter(_is_pefts, model.modules()))
        self._settings = self._live_settings()
        self._further_values: list[Any] = []
        """What is no entry, such as a dequantised weight. These have the next positions."""
        positions = {weight_key(value): index for index, value in enumerate(entries.values())}

        def position_of(value: object) -> int:
            if weight_key(value) in positions:
                return positions[weight_key(value)]
            self._further_values.append(value)
            return len(entries) + len(self._further_values) - 1

        # A tied weight has several names.
        names_by_id: dict[int, list[str]] = defaultdict(list)
        for name, value in merged_entries.items():
            names_by_id[id(value)].append(name)
        self._merges = [
            (merge.map_tensors(position_of), names_by_id[id(weight)]) for merge, weight in pending
        ]
        computed_ids = {id(weight) for _, weight in pending}
        self._positions = {
            name: 0 if id(value) in computed_ids else position_of(value)
            for name, value in merged_entries.items()
        }
        """Those of the merged model's entries, in order. A merge replaces what it computes."""
        self._host_shards: dict[int, Tensor] = {}
        """By merge, the shards in host memory, which costs more to get again than to fill.
        A GPU's memory is given back after each step, since training needs it."""

    def _live_settings(self) -> list[object]:
        settings: list[object] = []
        for layer in self._layers:
            settings += [list(layer.active_adapters), layer.disable_adapters]
            if "base_layer" in layer._modules:
                settings += [list(layer.merged_adapters), dict(getattr(layer, "scaling", ()))]
        return settings

    def fits(self, entries: Mapping[str, Any]) -> bool:
        """Whether the model, whose state dict this is, has the same tensors and settings."""
        if len(entries) != len(self._owners):
            return False
        values = entries.values()
        is_same = all(map(is_, values, self._owners))
        is_same = is_same or all(map(is_, map(trainers_own, values), self._owners))
        return is_same and self._live_settings() == self._settings

    def merged_entries(self, entries: Mapping[str, Any], staging_bytes: int) -> dict[str, Any]:
        """Merge the adapters in a state dict. A merged tensor is this rank's plain shard."""
        value_at = [*entries.values(), *self._further_values].__getitem__
        merged = dict(zip(self._positions, map(value_at, self._positions.values()), strict=True))
        shards = []
        for number, (by_position, names) in enumerate(self._merges):
            merge = by_position.map_tensors(value_at)
            shard = self._shard_for(number, merge)
            shards.append((merge, shard))
            merged |= dict.fromkeys(names, shard)
        lora.merge_into(shards, staging_bytes)
        return merged

    def _shard_for(self, number: int, merge: LoraMerge) -> Tensor:
        # `Module.to` moves or casts a parameter without replacing it.
        weight = local_tensor(merge.weight)
        shard = self._host_shards.pop(number, None)
        is_usable = shard is not None and weight.is_cpu and shard.dtype == weight.dtype
        if shard is None or not is_usable or shard.shape != weight.shape:
            with torch.inference_mode(False):
                # In a mapping, only this class tells a weight from a buffer.
                shard = nn.Parameter(merge.new_shard(), requires_grad=False)
        if shard.is_cpu:
            self._host_shards[number] = shard
        return shard


def _is_pefts(module: nn.Module) -> bool:
    """Whether a module has adapters that can be switched on and off."""
    return "base_layer" in module._modules or "modules_to_save" in module._modules


def _plain_copy(weights: nn.Module, merger: "_AdapterMerger") -> nn.Module:
    """A copy of a peft model's tree, in which `merger` has replaced each of peft's modules."""
    if reason := why_gathered(weights):
        raise PydistError(
            f"pydist cannot merge adapters under FSDP1 with {reason}; use FSDP2's fully_shard"
        )
    # Listing the entries also makes FSDP2 put its shards back in place of what it had gathered.
    refuse_placeholders(entries_of(weights))

    model = skeleton_of(weights, lambda tensor: tensor)
    for config in model.peft_config.values():
        if config.is_prompt_learning or config.peft_type == "XLORA":
            raise PydistError(f"peft cannot merge a {type(config).__name__}'s adapter into weights")
    # get_peft_model wraps a model, while transformers' add_adapter changes it in place.
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    vars(model).pop("peft_config", None)
    vars(model).pop("_hf_peft_config_loaded", None)
    forget_quantization(model)
    with torch.no_grad():
        plain: nn.Module = merger.plain(model, "")
    return plain


class _AdapterMerger:
    """Walks a copy of a peft model, and replaces each of peft's modules with a plain one.

    Attributes:
        pending: The plain LoRA merges, each with its new weight, which has no values yet. They
            wait so that their factors can be gathered together.
        is_all_pending: Whether nothing else in the copy has been computed from the model's values.
    """

    def __init__(self, staging_bytes: int, values: bool) -> None:
        self._staging_bytes = staging_bytes
        self._values = values
        self._weights_by_tie: dict[Hashable, nn.Parameter] = {}
        """The merged weights so far, by the `_tie_key` of their layers."""
        self.pending: list[tuple[LoraMerge, Tensor]] = []
        self.is_all_pending = True

    def finish(self) -> None:
        """Give the pending weights their values, if those are wanted."""
        if self._values:
            shards = [(merge, local_tensor(weight)) for merge, weight in self.pending]
            lora.merge_into(shards, self._staging_bytes)
        self.pending.clear()

    def plain(self, module: Any, path: str) -> Any:
        """The plain module that takes the place of the one at `path`, with plain children."""
        children = module._modules
        if "modules_to_save" in children:
            return self.plain(_active_copy(module), path)

        was_quantized = is_quantized(children.get("base_layer", module))
        if "base_layer" in children or "token_adapter" in children:
            module = self._merge(module, path)
        elif type(module).__module__.startswith("peft."):
            raise PydistError(f"peft cannot merge {path}, a {type(module).__name__}")
        module = dequantized(module, path)
        if was_quantized:
            # A pending merge would keep its layer's dequantised weight alive.
            self.is_all_pending = False
            self.finish()
        if was_quantized and not is_sharded(module.weight):
            # The GPU has no room for the whole model in a wider dtype.
            module.weight = nn.Parameter(module.weight.cpu(), requires_grad=False)

        for name, child in module.named_children():
            child_path = f"{path}.{name}" if path else name
            setattr(module, name, self.plain(child, child_path))
        return module

    def _merge(self, layer: Any, path: str) -> Any:
        """An adapted layer's base, with the adapters in its weights."""
        tie_key = _tie_key(layer)
        layer = dequantized(layer, path)
        if lora.is_plain(layer):
            base = layer.get_base_layer()
            for key, merge in lora.merges_of(layer, path).items():
                if key == "weight" and tie_key in self._weights_by_tie:
                    continue
                setattr(base, key, placed_like(merge.new_shard(), merge.weight))
                self.pending.append((merge, getattr(base, key)))
        else:
            self.is_all_pending = False
            base = _merged_by_peft(layer, path)
        if "weight" in base._parameters:
            base.weight = self._weights_by_tie.setdefault(tie_key, base.weight)
        return base


def _tie_key(layer: Any) -> Hashable:
    """A key that is equal for tied layers whose adapters are tied too, and which so stay tied."""
    keys: list[Hashable] = []
    for tensor in map(local_tensor, layer.parameters()):
        # Many flat shards are empty, and their memory tells nothing.
        has_origin = view_origin(tensor) is not None
        keys.append(weight_key(tensor) if has_origin else (*place_of(tensor), tensor.numel()))
    return frozenset(keys)


def _active_copy(wrapper: Any) -> Any:
    """Which copy of a module in `modules_to_save` computes: an adapter's, or the original."""
    adapters = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    if adapters and not wrapper.disable_adapters:
        return wrapper.modules_to_save[adapters[0]]
    return wrapper.original_module


# Any adapter other than plain LoRA is merged by peft itself, in a whole copy of one layer.


def _merged_by_peft(layer: Any, path: str) -> Any:
    """An adapted layer's base, with new tensors that are sharded as its own were."""
    tuner = _tuner_of(layer)
    warn(
        f"pydist has no way to merge {_method_of(tuner)} adapters shard by shard, so peft merges "
        "each such layer whole, which is slower",
        RuntimeWarning,
        once=True,
    )
    whole_layer = skeleton_of(layer, _whole_copy)
    try:
        base = _merge_and_unload(whole_layer)
    except Exception as error:  # Each method refuses in its own way.
        raise PydistError(f"peft cannot merge {path}: {error}") from error

    originals = tuner.get_base_layer().state_dict(keep_vars=True)
    for name, tensor in list(base.named_parameters()):
        original = originals.get(name)
        if original is not None and is_sharded(original):
            owner_path, _, key = name.rpartition(".")
            setattr(base.get_submodule(owner_path), key, sharded_like(tensor.data, original))
    return base


def _tuner_of(layer: Any) -> Any:
    """The module that has a layer's adapters. For trainable tokens, it is one level down."""
    return layer._modules.get("token_adapter", layer)


def _method_of(tuner: Any) -> str:
    """What a warning calls an adapter: its variant of LoRA, or the X of `peft.tuners.X`."""
    variants = list(getattr(tuner, "lora_variant", {}).values())
    if variants:
        return type(variants[0]).__name__
    return type(tuner).__module__.split(".")[2]


def _whole_copy(tensor: Tensor) -> Tensor:
    values = whole(tensor).detach().clone()
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def _merge_and_unload(layer: Any) -> Any:
    """Have peft merge the active adapters into a copy of a layer, and return its base."""
    tuner = _tuner_of(layer)
    if tuner.disable_adapters:
        if tuner.merged:
            tuner.unmerge()
        return tuner.get_base_layer()

    pending = [name for name in tuner.active_adapters if name not in tuner.merged_adapters]
    # peft would warn of the adapters that the user has merged already.
    for module in layer.modules():
        if "merged_adapters" in vars(module):
            module.merged_adapters = []
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=pending
        )
    layer.merge(adapter_names=pending)
    return tuner.get_base_layer()
