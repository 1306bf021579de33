"""A live SGLang worker's model: what it cannot take, and how it is written.

SGLang's `begin_weight_update` unpacks what kernels have repacked, and its `end_weight_update` packs
it again. A loader may end with `post_load_weights`, which derives weights from others, as
DeepSeek's does. That step is put off, and runs once when all is written, unless the layers are
rebuilt.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from packaging.version import Version
from sglang.srt.runtime_context import get_exec, get_model
from torch import Tensor, nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.published import as_published
from pydist.core.models.spec import ModelSpec
from pydist.integrations.sglang.compat import NEWEST_TESTED, SGLANG
from pydist.integrations.sglang.packed_scales import PackedScales
from pydist.integrations.sglang.rebuilding import Rebuilding
from pydist.serving.worker.coverage import rejected_by, trace_with_skips, without
from pydist.serving.worker.module import ModuleReceiver, views_restored
from pydist.weights.tracing.ledger import key_of
from pydist.weights.tracing.tracer import Tracer


def _muse_as_published(config: dict[str, Any]) -> dict[str, Any]:
    """Muse Glimmer's config in transformers' form. SGLang flattens it, and renames settings."""
    theta = config["rope_theta"]
    language = {key: value for key, value in config.items() if key != "vision_config"} | {
        "model_type": "muse_glimmer_text",
        "hidden_activation": config["hidden_act"],
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "layer_rope_theta": [theta if has_rope else 0 for has_rope in config["no_rope_layers"]],
        "final_logit_softcapping": config["output_soft_cap_temp"],
        "qk_scale_factor": config["qk_scale_factor"] / math.sqrt(config["head_dim"]),
    }
    return config | {"text_config": language}


class SglangReceiver(ModuleReceiver):
    """The `Receiver` of an SGLang worker.

    Args:
        runner: SGLang's `ModelRunner`.
        sessions: The scheduler's object that tracks the updates which come by SGLang's own routes.
    """

    memory_option = "--mem-fraction-static"

    def __init__(self, runner: Any, sessions: Any = None) -> None:
        device_name = "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
        device = torch.device(device_name)
        super().__init__(runner.model, runner.model_config, device)
        self._runner = runner
        self._updater = runner.weight_updater
        self._sessions = sessions
        self._deriving: dict[Any, bool] = {}
        """The modules whose `post_load_weights` the loader calls, and whether it names weights."""
        is_rebuilt = self._model_config.quantization and not self._block
        self._rebuilding = Rebuilding(runner.model, device) if is_rebuilt else None
        self._packed_scales = PackedScales(runner.model if self._block else nn.Module())

        version = SGLANG.version
        if version and Version(version).release[:2] > Version(NEWEST_TESTED).release:
            self.doubt = f"SGLang {version} is newer than any tested"

    @property
    def _has_head(self) -> bool:
        return bool(self._model_config.is_generation)

    @property
    def _has_graphs(self) -> bool:
        return self.device.type != "cpu" and not get_exec().graph.disable_cuda_graph

    @property
    def _max_length(self) -> int:
        return int(self._model_config.context_len)

    @property
    def _quantizes_cache(self) -> bool:
        return bool(self._runner.kv_cache_dtype.itemsize == 1)

    @property
    def _has_cache_scales_apart(self) -> bool:
        return get_model().quantization_param_path is not None

    def _running_config(self) -> dict[str, Any]:
        config = super()._running_config()
        return _muse_as_published(config) if config["model_type"] == "muse_glimmer" else config

    def _inspect(self, model: ModelSpec) -> str | None:
        if rejection := self._updater.load_rejection("an update"):
            raise PydistError(rejection)
        self._study_checkpoint(model, self._model_config.model_path)
        if self._rebuilding:
            taken = without(model, rejected_by(self, model))
            self._learn_sources(self._rebuilding, self.compressed(taken) or taken)
            method = self._model_config.quantization
            return f"its layers are made anew, because of its quantisation, {method}"

        weights = self._module.parameters()
        if any(weight.device != self.device for weight in weights if weight.numel()):
            return "SGLang has offloaded some of its weights"
        with views_restored(list(self._module.parameters())):
            self._packed_scales.unpack()
            packed = self._storages()
        with self._as_loaded():
            unpacked = self._storages()
        moved = [name for name, storage in unpacked.items() if storage != packed.get(name)]
        return f"SGLang unpacks {abbreviate(moved)} into other memory" if moved else None

    def _storages(self) -> dict[str, int]:
        return {name: key_of(weight) for name, weight in self._module.named_parameters()}

    def _learn_sources(self, rebuilding: Rebuilding, stored: ModelSpec) -> None:
        """Trace which stored tensors go into each layer that is rebuilt."""
        skipped: set[str] = set()
        trace = trace_with_skips(self, stored, skipped)
        # A computed vector, such as a norm's weight, goes into no quantised layer.
        computed = [name for name in skipped if len(stored.shapes[name]) > 1 or "_scale" in name]
        if computed or not all(self._deriving.values()):
            names = abbreviate(sorted(computed)) or "its weights"
            raise PydistError(
                f"its loader computes with {names}, and pydist "
                "follows that in no quantisation but block FP8"
            )
        rebuilding.learn(trace.loads())

    def scheme(self) -> BlockFp8 | None:
        if not self._block:
            return None
        configs = (getattr(layer, "quant_config", None) for layer in self._module.modules())
        config: Any = next(filter(None, configs), None)
        is_rounded = getattr(config, "scale_fmt", None) == "ue8m0"
        return BlockFp8(block=self._block, power_of_two=is_rounded)

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        weights = list(self._module.parameters())
        with views_restored(weights), self._updater.weight_scope():
            self._packed_scales.unpack()
            # The tracer holds back all writes, so that unpacking changes only the views.
            with torch.no_grad(), Tracer(weights), self._without_rebuilt_layers():
                self._updater.begin_weight_update()
            with self._rebuilding.on_meta() if self._rebuilding else nullcontext():
                yield

    def _without_rebuilt_layers(self) -> AbstractContextManager[None]:
        """In this block, SGLang's own steps see only the layers that are not rebuilt."""
        return self._rebuilding.hidden() if self._rebuilding else nullcontext()

    def _load_stored(self, tensors: Mapping[str, Tensor]) -> None:
        if self._rebuilding:
            self._rebuilding.load(tensors, self._load_and_derive)
        else:
            self._load(tensors.items())

    def _load_and_derive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Load with `post_load_weights`, which can read a layer only while that is rebuilt."""
        self._call_loader(tensors)

    def _call_loader(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with self._updater.weight_scope():
            self._module.load_weights(as_published(self._model_config.hf_config, tensors))

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Load, and only note the calls of `post_load_weights`."""

        def note(module: Any, *_: object, weight_names: object = None, **__: object) -> None:
            self._deriving[module] = weight_names is not None

        modules = [
            layer for layer in self._module.modules() if hasattr(type(layer), "post_load_weights")
        ]
        for module in modules:
            module.post_load_weights = partial(note, module)
        try:
            self._call_loader(tensors)
        finally:
            for module in modules:
                del module.post_load_weights

    def _required(self, *, is_proven: bool) -> Iterable[str]:
        if is_proven:
            return []
        # Scales need not be loaded.
        return [name for name, weight in self._module.named_parameters() if weight.numel() > 1]

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        if self._sessions is not None and SGLANG.read(self._sessions, "_session"):
            raise PydistError("another update is open there; call /end_weight_update")
        return super().weight_views(names)

    def _begin(self) -> None:
        self._packed_scales.unpack()
        with self._without_rebuilt_layers():
            self._updater.begin_weight_update()
        if self._rebuilding:
            self._rebuilding.begin()
        for layer, name in product(self._module.modules(), ("k_scale", "v_scale")):
            # A sleep loses the KV cache's scales, but not their copies as numbers.
            scale = layer._parameters.get(name)
            number = getattr(layer, f"{name}_float", None)
            if scale is not None and number:
                scale.data.fill_(number)

    def _finish(self, written: Sequence[str]) -> None:
        with torch.no_grad(), self._updater.weight_scope():
            if not self._rebuilding:
                for module in self._deriving:
                    module.post_load_weights()
        if self._rebuilding and self._rebuilding.unfinished:
            raise PydistError(
                f"{abbreviate(self._rebuilding.unfinished)} did not get all of its tensors"
            )
        with self._without_rebuilt_layers(), self._packed_scales.packed():
            if failure := self._updater.end_weight_update(run_post_load=False):
                raise PydistError(failure)
