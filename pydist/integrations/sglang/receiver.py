"""A live SGLang worker's model: what it cannot take, and how it is written.

SGLang's bracket unpacks what kernels have repacked, and packs it again afterwards. A loader may end
with `post_load_weights`, which derives weights from others, as DeepSeek's does. That step is put
off, and runs once when all is written, unless the layers are made anew.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_model
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.integrations.sglang.rebuilding import Rebuilding
from pydist.serving.worker.coverage import rejected_by, trace_with_skips, without
from pydist.serving.worker.module import ModuleReceiver, views_restored
from pydist.weights.tracing.ledger import key_of
from pydist.weights.tracing.tracer import Tracer


class SglangReceiver(ModuleReceiver):
    memory_option = "--mem-fraction-static"

    def __init__(self, runner: Any, sessions: Any = None) -> None:
        """`sessions` keeps track of updates that come by SGLang's own routes."""
        device = torch.device(
            "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
        )
        super().__init__(runner.model, runner.model_config, device)
        self._runner = runner
        self._updater, self._sessions = runner.weight_updater, sessions
        self._deriving: dict[Any, bool] = {}
        """The modules whose `post_load_weights` the loader calls, and whether it says for what."""
        is_rebuilt = self._model_config.quantization and not self._block
        self._rebuilding = Rebuilding(runner.model, device) if is_rebuilt else None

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

    def _inspect(self, model: ModelSpec) -> str | None:
        if rejection := self._updater.load_rejection("an update"):
            raise PydistError(rejection)
        self._study_checkpoint(model, self._model_config.model_path)
        if self._rebuilding:
            taken = without(model, rejected_by(self, model))
            self._learn_sources(self._rebuilding, self.compressed(taken) or taken)
            method = self._model_config.quantization
            return f"its layers are made anew, because of its quantisation, {method}"
        if any(x.device != self.device for x in self._module.parameters() if x.numel()):
            return "SGLang has offloaded some of its weights"
        before = {name: key_of(x) for name, x in self._module.named_parameters()}
        with self._as_loaded():
            moved = [n for n, x in self._module.named_parameters() if key_of(x) != before.get(n)]
        return f"SGLang unpacks {some(moved)} into other memory" if moved else None

    def _learn_sources(self, rebuilding: Rebuilding, stored: ModelSpec) -> None:
        found = trace_with_skips(self, stored, skipped := set[str]())
        computed = [x for x in skipped if len(stored.shapes[x]) > 1 or "_scale" in x]
        if computed or not all(self._deriving.values()):
            raise PydistError(
                f"its loader computes with {some(sorted(computed)) or 'its weights'}, and pydist "
                "follows that in no quantisation but block FP8"
            )
        rebuilding.learn(found.loads())

    def scheme(self) -> BlockFp8 | None:
        if not self._block:
            return None
        found = (getattr(x, "quant_config", None) for x in self._module.modules())
        settings: Any = next(filter(None, found), None)
        return BlockFp8(
            block=self._block, power_of_two=getattr(settings, "scale_fmt", None) == "ue8m0"
        )

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        weights = list(self._module.parameters())
        with views_restored(weights), self._updater.weight_scope():
            with torch.no_grad(), Tracer(weights), self._others():  # It changes views alone.
                self._updater.begin_weight_update()
            with self._rebuilding.on_meta() if self._rebuilding else nullcontext():
                yield

    def _others(self) -> AbstractContextManager[None]:
        """Only the layers that are not made anew."""
        return self._rebuilding.hidden() if self._rebuilding else nullcontext()

    def _load_stored(self, tensors: Mapping[str, Tensor]) -> None:
        if self._rebuilding:
            self._rebuilding.load(tensors, self._load_and_derive)
        else:
            self._load(tensors.items())

    def _load_and_derive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Only now is the layer in the form that `post_load_weights` reads."""
        with self._updater.weight_scope():
            self._module.load_weights(tensors)

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        def note(module: Any, *_: object, weight_names: object = None, **__: object) -> None:
            self._deriving[module] = weight_names is not None

        modules = [x for x in self._module.modules() if hasattr(type(x), "post_load_weights")]
        for module in modules:
            module.post_load_weights = partial(note, module)
        try:
            with self._updater.weight_scope():
                self._module.load_weights(tensors)
        finally:
            for module in modules:
                del module.post_load_weights

    def _required(self, *, is_proven: bool) -> Iterable[str]:
        """Scales need not be loaded."""
        return [n for n, x in self._module.named_parameters() if x.numel() > 1 and not is_proven]

    def places(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        if getattr(self._sessions, "_session", None):
            raise PydistError("another update is open there; call /end_weight_update")
        return super().places(names)

    def _begin(self) -> None:
        with self._others():
            self._updater.begin_weight_update()
        if self._rebuilding:
            self._rebuilding.begin()
        for layer, name in product(self._module.modules(), ("k_scale", "v_scale")):
            # A sleep loses the KV cache's scales, but not their copies as numbers.
            scale, number = layer._parameters.get(name), getattr(layer, f"{name}_float", None)
            if scale is not None and number:
                scale.data.fill_(number)

    def _finish(self, written: Sequence[str]) -> None:
        with torch.no_grad(), self._updater.weight_scope():
            for module in () if self._rebuilding else self._deriving:
                module.post_load_weights()
        if self._rebuilding and (unfinished := self._rebuilding.unfinished):
            raise PydistError(f"{some(unfinished)} did not get all of its tensors")
        with self._others():
            if failure := self._updater.end_weight_update(run_post_load=False):
                raise PydistError(failure)
