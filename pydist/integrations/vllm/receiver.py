"""A live vLLM worker's model: what it cannot take, and in which way it is written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
import vllm
from packaging.version import Version
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.model_loader import reload

from pydist._warnings import warn
from pydist.core.errors import some
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.summary import in_units
from pydist.integrations.vllm.reloading import ByLayers, Directly, InPlace, Reloading
from pydist.integrations.vllm.settings import Settings
from pydist.serving.worker.module import ModuleReceiver, restored

NEWEST_TESTED = (0, 36)
_PLAIN_CACHES = {"auto", "float16", "bfloat16", "float32"}


def _as_published(module: Any, name: str) -> str:
    """transformers 5 has dropped a level of vision towers that vLLM and published files keep."""
    mapper = getattr(module, "hf_to_vllm_mapper", None)
    path = ((mapper and mapper._map_name(name)) or name).split(".")
    while path[0] in getattr(module, "_modules", ()) and len(path) > 1:
        module = module._modules[path.pop(0)]
    if list(getattr(module, "_modules", ())) == ["vision_model"] and name.endswith(
        rest := ".".join(path)
    ):
        return f"{name.removesuffix(rest)}vision_model.{rest}"
    return name


@contextmanager
def _without_lora_layers(module: Any) -> Iterator[None]:
    """Older loaders do not find the weights inside them."""
    families = [layer._modules for layer in module.modules()]
    with restored(families):
        for children in families:
            children.update({n: getattr(x, "base_layer", x) for n, x in children.items()})
        yield


def _why_by_layers(module: Any, config: Any) -> str | None:
    for cause in Settings.model_validate(config).slow_causes:
        return cause
    if hasattr(reload, "direct") and not reload.direct.reloads_directly(module):
        return reload.direct.direct_reload_refusal(config) or "VLLM_RELOAD_MODE"
    return None


class VllmReceiver(ModuleReceiver):
    memory_option = "--gpu-memory-utilization"
    # vLLM sets Llama 4's by the length that it serves, whatever the config says.
    _own_settings = ("attn_temperature_tuning",)

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        super().__init__(module, config.model_config, device)
        self._config, self._cause = config, _why_by_layers(module, config)
        if self._model_config.quantization and not self.scheme():
            self._cause = f"its quantisation, {self._model_config.quantization}"
        way = ByLayers if self._cause else Directly if hasattr(reload, "direct") else InPlace
        self._reloading: Reloading = way(module, config, device)
        is_new = Version(vllm.__version__).release[:2] > NEWEST_TESTED
        self.doubt = f"vLLM {vllm.__version__} is newer than any tested" if is_new else None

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
        if isinstance(self._reloading, InPlace):
            self._tell_of_staging()
        self._study_checkpoint(model, self._model_config.model)
        return self._cause and f"vLLM reloads layer by layer, because of {self._cause}"

    def _tell_of_staging(self) -> None:
        with self._as_loaded():
            staged = {name: x.nbytes for name, x in self._module.named_parameters() if x.is_meta}
        if staged:
            message = (
                f"vLLM {vllm.__version__} cannot repack {some(staged)} in place, so an update "
                f"holds and copies {in_units(sum(staged.values()))} more"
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
            self._module.load_weights((_as_published(self._module, name), x) for name, x in tensors)

    def _required(self, *, is_proven: bool) -> Iterable[str]:
        """After a start with no checkpoint there is no record.

        Scales need not be loaded, and nor what the steps after loading derive.
        """
        known = vars(self._module)
        is_in_place = isinstance(self._reloading, InPlace)
        return known.get("_required_params") or [
            name
            for name, parameter in self._module.named_parameters()
            if not is_proven and parameter.numel() > 1
            if is_in_place or name in known.get("_ckpt_param_names", ())
        ]

    def _writable(self) -> AbstractContextManager[None]:
        return self._reloading.writable(is_calibrated=bool(self._calibration))

    def places(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        if not isinstance(self._reloading, InPlace):
            return super().places(names)
        with self._writable():
            return {name: attrgetter(name)(self._module).detach() for name in names}

    def _begin(self) -> None:
        with torch.inference_mode(False):
            self._reloading.begin()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        with self._writable():
            super().load(tensors)

    def _finish(self, written: Sequence[str]) -> None:
        with self._writable() if isinstance(self._reloading, ByLayers) else nullcontext():
            self._reloading.finish(written)
