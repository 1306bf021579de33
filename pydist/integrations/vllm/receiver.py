"""A live vLLM worker's model: what it cannot take, and in which way it is written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import vllm
from packaging.version import Version
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.model_loader import reload

from pydist._warnings import warn
from pydist.core.errors import abbreviate
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.published import as_published
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.summary import in_units
from pydist.integrations.vllm.compat import (
    CHECKPOINT_PARAMETERS,
    NEWEST_TESTED,
    REQUIRED_PARAMETERS,
)
from pydist.integrations.vllm.reloading import (
    DirectReloading,
    InPlaceReloading,
    LayerwiseReloading,
    Reloading,
)
from pydist.integrations.vllm.settings import VllmSettings
from pydist.serving.worker.module import ModuleReceiver, restored, weight_at

_PLAIN_CACHES = {"auto", "float16", "bfloat16", "float32"}


def _with_tower_level(module: Any, name: str) -> str:
    """A tensor's name, with the level that transformers 5 has dropped from vision towers.

    vLLM and published files keep that level, "vision_model".
    """
    mapper = getattr(module, "hf_to_vllm_mapper", None)
    mapped_name = mapper._map_name(name) if mapper else None
    path = (mapped_name or name).split(".")

    # Follow the name down vLLM's modules, as far as it leads.
    while len(path) > 1 and path[0] in _children(module):
        module = module._modules[path.pop(0)]
    rest = ".".join(path)
    if list(_children(module)) == ["vision_model"] and name.endswith(rest):
        return f"{name.removesuffix(rest)}vision_model.{rest}"
    return name


def _children(module: Any) -> Mapping[str, Any]:
    """A module's submodules. A submodule may be None."""
    return {} if module is None else module._modules


@contextmanager
def _without_lora_layers(module: Any) -> Iterator[None]:
    """Put each LoRA layer's base in its place, since older loaders do not look inside one."""
    child_tables = [layer._modules for layer in module.modules()]
    with restored(child_tables):
        for children in child_tables:
            for name, child in children.items():
                children[name] = getattr(child, "base_layer", child)
        yield


def _why_by_layers(module: Any, config: Any) -> str | None:
    """The setting because of which vLLM can reload this model only layer by layer, or None."""
    causes = VllmSettings.model_validate(config).slow_causes
    if causes:
        return causes[0]
    if hasattr(reload, "direct") and not reload.direct.reloads_directly(module):
        return reload.direct.direct_reload_refusal(config) or "VLLM_RELOAD_MODE"
    return None


class VllmReceiver(ModuleReceiver):
    """The `Receiver` of a vLLM worker. `config` is its `VllmConfig`."""

    memory_option = "--gpu-memory-utilization"
    # vLLM sets Llama 4's by the length that it serves, whatever the config says.
    _own_settings = ("attn_temperature_tuning",)

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        super().__init__(module, config.model_config, device)
        self._config = config
        self._slow_cause = _why_by_layers(module, config)
        if self._model_config.quantization and not self.scheme():
            self._slow_cause = f"its quantisation, {self._model_config.quantization}"

        self._reloading: Reloading
        if self._slow_cause:
            self._reloading = LayerwiseReloading(module, config, device)
        elif hasattr(reload, "direct"):
            self._reloading = DirectReloading(module, config, device)
        else:
            self._reloading = InPlaceReloading(module, config, device)

        if Version(vllm.__version__).release[:2] > Version(NEWEST_TESTED).release:
            self.doubt = f"vLLM {vllm.__version__} is newer than any tested"

    @property
    def _has_head(self) -> bool:
        return bool(self._model_config.runner_type == "generate")

    @property
    def _has_graphs(self) -> bool:
        mode = self._config.compilation_config.cudagraph_mode
        return self.device.type != "cpu" and mode not in (None, CUDAGraphMode.NONE)

    @property
    def _max_length(self) -> int:
        return int(self._model_config.max_model_len)

    @property
    def _quantizes_cache(self) -> bool:
        # A layer may choose FP8 itself, from the checkpoint, where the flag says "auto".
        dtypes = {vars(layer).get("kv_cache_dtype", "auto") for layer in self._module.modules()}
        return bool(dtypes - _PLAIN_CACHES)

    def _running_config(self) -> dict[str, Any]:
        config = super()._running_config()
        text = config.get("text_config") or config
        if window := self._config.cache_config.sliding_window:
            # This window is every layer's, even if an override has left the config at odds with it.
            text["sliding_window"] = window
            if "use_sliding_window" in text:
                text["use_sliding_window"] = True
            if text.get("layer_types"):
                sliding = {"full_attention": "sliding_attention"}
                text["layer_types"] = [sliding.get(kind, kind) for kind in text["layer_types"]]
        return config

    def _inspect(self, model: ModelSpec) -> str | None:
        self._reloading.require_private_names()
        if isinstance(self._reloading, InPlaceReloading):
            self._warn_of_staging()
        self._study_checkpoint(model, self._model_config.model)
        if self._slow_cause:
            return f"vLLM reloads layer by layer, because of {self._slow_cause}"
        return None

    def _warn_of_staging(self) -> None:
        with self._as_loaded():
            parameters = self._module.named_parameters()
            staged = {name: weight.nbytes for name, weight in parameters if weight.is_meta}
        if staged:
            message = (
                f"vLLM {vllm.__version__} cannot repack {abbreviate(staged)} in place, so an "
                f"update holds and copies {in_units(sum(staged.values()))} more"
            )
            warn(message, RuntimeWarning)

    def scheme(self) -> BlockFp8 | None:
        if not self._block:
            return None
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        settings = self._config.quant_config
        # DeepGEMM would otherwise quantise the weights a second time.
        is_rounded = is_deep_gemm_e8m0_used() and settings.use_deep_gemm is not False
        return BlockFp8(block=self._block, power_of_two=is_rounded)

    def _as_loaded(self) -> AbstractContextManager[None]:
        return self._reloading.as_loaded()

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with _without_lora_layers(self._module) if self._config.lora_config else nullcontext():
            tensors = as_published(self._model_config.hf_config, tensors)
            renamed = ((_with_tower_level(self._module, name), tensor) for name, tensor in tensors)
            self._module.load_weights(renamed)

    def _required(self, *, is_proven: bool) -> Iterable[str]:
        # Where vLLM reloads directly, it knows what its first load filled, if it had a checkpoint.
        attributes = vars(self._module)
        first_loaded: Iterable[str] | None = attributes.get(REQUIRED_PARAMETERS)
        if first_loaded:
            return first_loaded
        if is_proven:
            return []

        # Scales need not be loaded, and nor what the steps after loading derive.
        names = [name for name, weight in self._module.named_parameters() if weight.numel() > 1]
        if isinstance(self._reloading, InPlaceReloading):
            return names
        return [name for name in names if name in attributes.get(CHECKPOINT_PARAMETERS, ())]

    def _writable(self) -> AbstractContextManager[None]:
        return self._reloading.writable(is_calibrated=bool(self._calibration))

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        if not isinstance(self._reloading, InPlaceReloading):
            return super().weight_views(names)
        # These views are not kept, since a staged weight has new memory in each update.
        with self._writable():
            return {name: weight_at(self._module, name).detach() for name in names}

    def _begin(self) -> None:
        with torch.inference_mode(False):
            self._reloading.begin()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        with self._writable():
            super().load(tensors)

    def _finish(self, written: Sequence[str]) -> None:
        with self._writable() if isinstance(self._reloading, LayerwiseReloading) else nullcontext():
            self._reloading.finish(written)
