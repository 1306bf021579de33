"""A live vLLM worker's model: what it cannot take, and how it is written.

After loading, kernels may reorder or reshape a weight. vLLM's reload bracket views it as the loader
knew it, and then runs those steps again at the same addresses.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import SCALE, BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.engines.feed import State
from pydist.tensors.weights.tracing import trace

_SHAPING = (
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "n_routed_experts",
    "num_attention_heads",
    "num_experts",
    "num_hidden_layers",
    "num_key_value_heads",
    "num_local_experts",
    "vocab_size",
)
"""Loaders cut their share out of a tensor, and so may take one that is too large."""


def _hooks() -> tuple[Any, Any]:
    import vllm

    try:
        from vllm.model_executor.model_loader.reload import direct, lifecycle
    except ImportError as error:
        raise PydistError(f"vLLM {vllm.__version__} lacks 0.35's reload hooks: {error}") from None
    return direct, lifecycle


def _refuse_settings(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.enable_eplb:
        raise PydistError("expert load balancing (--enable-eplb) moves experts while it serves")
    if (placement := parallel.expert_placement_strategy) != "linear":
        raise PydistError(f"--expert-placement-strategy must be linear, not {placement}")
    if (method := config.model_config.quantization) not in (None, "fp8"):
        raise PydistError(f"its weights are quantised ({method}), and pydist knows only block FP8")


def _refuse_other_model(model_config: Any, model: ModelSpec) -> None:
    ours, theirs = json.loads(model.config_json or "{}"), model_config.hf_text_config
    ours = ours.get("text_config") or ours
    for key in _SHAPING:
        if None not in (pair := (ours.get(key), getattr(theirs, key, None))) and pair[0] != pair[1]:
            raise PydistError(f"{key} is {pair[1]} there, and {pair[0]} on the trainer")
    is_tied = getattr(theirs, "tie_word_embeddings", False)
    if is_tied and model_config.runner_type == "generate" and "lm_head.weight" in model.shapes:
        raise PydistError("its head is its embedding, and the trainer has a lm_head.weight apart")


class VllmModel:
    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self._device = module, config, device
        self.is_torn = self.is_open = False
        self.writes = 0
        """How many updates have begun to write."""
        self._places: dict[str, Tensor] = {}
        self._placed: object = None
        """Where the weights were when those views were taken."""

    def inspect(self, model: ModelSpec) -> str | None:
        direct, _ = _hooks()
        _refuse_settings(self._config)
        _refuse_other_model(self._config.model_config, model)
        if direct.reloads_directly(self._module):
            return None
        cause = "--enable-lora" if self._config.lora_config else "VLLM_RELOAD_MODE"
        cause = direct.direct_reload_refusal(self._config) or cause
        reason = f"vLLM reloads layer by layer, because of {cause}"
        if self.scheme():
            raise PydistError(f"{reason}, and then pydist cannot see which weights are FP8")
        return reason

    def scheme(self) -> BlockFp8 | None:
        if not self._config.model_config.quantization:
            return None
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        settings = self._config.quant_config
        if not (block := getattr(settings, "weight_block_size", None)):
            raise PydistError("its FP8 has no weight_block_size, and pydist knows only block FP8")
        # DeepGEMM would otherwise quantise the weights a second time.
        is_rounded = is_deep_gemm_e8m0_used() and settings.use_deep_gemm is not False
        return BlockFp8(block=block, power_of_two=is_rounded)

    def state(self) -> State:
        return State(self.is_torn, self.is_open)

    def device(self) -> str:
        return str(self._device)

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        """The bracket's views without its zeroing, and undone at the end."""
        direct, _ = _hooks()
        tensors = [tensor for _, tensor in direct.loadable_tensors(self._module)]
        data = [tensor.data for tensor in tensors]
        saved = [(vars(owner), dict(vars(owner))) for owner in (self._module, *tensors)]
        try:
            for tensor in tensors:
                vars(tensor).pop("fill_on_reload", None)
            direct.begin_direct_reload(self._module)
            yield
        finally:
            for tensor, before in zip(tensors, data, strict=True):
                tensor.data = before
            for attributes, contents in saved:
                attributes.clear()
                attributes.update(contents)

    def trace(self, model: ModelSpec, kept: ModelSpec) -> Holding:
        module = self._module
        with self._as_loaded():
            return trace(module, module.load_weights, model, kept)

    def check(self, holding: Holding, *, is_whole: bool) -> None:
        module = self._module
        # After a start with no checkpoint there is no record. Scales need not be loaded.
        required = vars(module).get("_required_params") or [
            name for name, parameter in module.named_parameters() if parameter.numel() > 1
        ]
        if is_whole and (missing := sorted({*required} & {*holding.others})):
            raise PydistError(f"the trainer has nothing that loads into {some(missing)}")
        # Its loader would cast a plain tensor to FP8 with no scale.
        partial = {holding.tensors[i].name for i in holding.untouched.rows[:, 1:2].ravel().tolist()}
        left = {*holding.others, *(() if is_whole else partial)}
        for name, weight in module.named_parameters():
            if name in left and (
                weight.dtype == torch.float8_e4m3fn
                or (name.endswith(SCALE) and name not in partial)
            ):
                raise PydistError(f"its {name} is block FP8, and pydist cannot trace its loading")

    def _whereabouts(self, names: Sequence[str]) -> list[tuple[int, int]]:
        tensors = (attrgetter(name)(self._module) for name in names)
        return [(id(tensor), tensor.data_ptr()) for tensor in tensors]

    def places(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        if (now := self._whereabouts(names)) != self._placed or list(self._places) != names:
            with self._as_loaded():
                self._places = {name: attrgetter(name)(self._module).detach() for name in names}
            self._placed = now
        return self._places

    def begin(self) -> None:
        self.is_torn, self.writes = True, self.writes + 1
        with torch.inference_mode(False):
            _hooks()[1].start_reload(self._module)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            self._module.load_weights(iter(tensors.items()))

    def finish(self, written: Sequence[str]) -> None:
        direct, lifecycle = _hooks()
        for name in written:
            direct.mark_loaded(self._module, name)
        lifecycle.finish_reload(self._module, self._config.model_config, self._device)
        self.is_torn = False
        if self._whereabouts(written) != self._placed:
            self._places = {}
