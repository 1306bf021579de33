"""A live SGLang worker's model: what it cannot take, and how it is written.

SGLang's bracket unpacks what kernels have repacked, and packs it again afterwards. A loader may end
with `post_load_weights`, which derives weights from others, as DeepSeek's does. That step is put
off, and runs once when all is written.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.engines.module import ModuleReceiver, views_restored
from pydist.tensors.weights.ledger import key_of
from pydist.tensors.weights.tracer import Tracer


class SglangReceiver(ModuleReceiver):
    memory_option = "--mem-fraction-static"

    def __init__(self, runner: Any, sessions: Any = None) -> None:
        """`sessions` keeps track of updates that come by SGLang's own routes."""
        device = torch.device(
            "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
        )
        super().__init__(runner.model, runner.model_config, device)
        self._updater, self._sessions = runner.weight_updater, sessions
        self._deriving: dict[Any, None] = {}
        """The modules whose `post_load_weights` the loader calls."""

    @property
    def _has_head(self) -> bool:
        return bool(self._model_config.is_generation)

    def inspect(self, model: ModelSpec) -> str | None:
        self._refuse_other_model(model)
        if rejection := self._updater.load_rejection("an update"):
            raise PydistError(rejection)
        if self._stored_quantization:
            self._read_calibration(model, self._model_config.model_path)
        if any(x.device != self.device for x in self._module.parameters() if x.numel()):
            return "SGLang has offloaded some of its weights"
        before = {name: key_of(x) for name, x in self._module.named_parameters()}
        with self._as_loaded():
            moved = [n for n, x in self._module.named_parameters() if key_of(x) != before.get(n)]
        return f"SGLang unpacks {some(moved)} into other memory" if moved else None

    def scheme(self) -> BlockFp8 | None:
        if not self._model_config.quantization:
            return None
        found = (getattr(x, "quant_config", None) for x in self._module.modules())
        settings: Any = next(filter(None, found), None)
        if not (block := getattr(settings, "weight_block_size", None)):
            raise PydistError("its FP8 has no weight_block_size, and pydist knows only block FP8")
        return BlockFp8(block=block, power_of_two=getattr(settings, "scale_fmt", None) == "ue8m0")

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        weights = list(self._module.parameters())
        with views_restored(weights), self._updater.weight_scope():
            with torch.no_grad(), Tracer(weights):  # So it changes views, and no value.
                self._updater.begin_weight_update()
            yield

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        def note(module: Any, *_: object, **__: object) -> None:
            self._deriving[module] = None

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

    def begin(self) -> None:
        self._updater.begin_weight_update()
        self._begin_loading()

    def finish(self, written: Sequence[str]) -> None:
        with torch.no_grad(), self._updater.weight_scope():
            for module in self._deriving:
                module.post_load_weights()
        if failure := self._updater.end_weight_update(run_post_load=False):
            raise PydistError(failure)
        self._forget_moved()
