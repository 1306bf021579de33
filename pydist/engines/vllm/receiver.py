"""A live vLLM worker's model: what it cannot take, and how it is written.

After loading, kernels may reorder or reshape a weight. vLLM's reload bracket views it as the loader
knew it, and then runs those steps again at the same addresses.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import CONFIG_KEY, SCALE, BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.shell.checkpoints.reading import model_of_config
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


def reload_hooks() -> tuple[Any, Any]:
    import vllm

    try:
        from vllm.model_executor.model_loader.reload import direct, lifecycle
    except ImportError as error:
        raise PydistError(f"vLLM {vllm.__version__} lacks 0.35's reload hooks: {error}") from None
    return direct, lifecycle


def _refuse_other_model(model_config: Any, model: ModelSpec) -> None:
    # As dicts, since a config whose layers differ raises when it is asked for one size.
    ours, theirs = json.loads(model.config_json or "{}"), model_config.hf_text_config.to_dict()
    ours = ours.get("text_config") or ours
    for key in _SHAPING:
        if None not in (pair := (ours.get(key), theirs.get(key))) and pair[0] != pair[1]:
            raise PydistError(f"{key} is {pair[1]} there, and {pair[0]} on the trainer")


def _refuse_untied_head(model: ModelSpec, checkpoint: ModelSpec | None, unused: Set[str]) -> None:
    """A loader that ties them skips the head, or writes it over the embedding."""
    ties = {name for pair in checkpoint.tied.items() for name in pair} if checkpoint else set()
    heads = [
        x
        for x in model.shapes
        if f".{x}".endswith(".lm_head.weight") or (checkpoint and x in checkpoint.tied)
    ]
    if heads and not unused.isdisjoint([*heads, *ties]):
        raise PydistError(f"its head is its embedding, and the trainer has a {heads[0]} apart")


@contextmanager
def _restored(owners: Iterable[dict[str, Any]]) -> Iterator[None]:
    saved = [(attributes, dict(attributes)) for attributes in owners]
    try:
        yield
    finally:
        for attributes, contents in saved:
            attributes.clear()
            attributes.update(contents)


@contextmanager
def _as_loaded_directly(module: Any) -> Iterator[None]:
    """The bracket's views without its zeroing."""
    direct, _ = reload_hooks()
    tensors = [tensor for _, tensor in direct.loadable_tensors(module)]
    data = [tensor.data for tensor in tensors]
    with _restored(map(vars, (module, *tensors))):
        try:
            for tensor in tensors:
                vars(tensor).pop("fill_on_reload", None)
            direct.begin_direct_reload(module)
            yield
        finally:
            for tensor, before in zip(tensors, data, strict=True):
                tensor.data = before


@contextmanager
def _as_loaded_by_layers(module: Any) -> Iterator[None]:
    """The meta tensors that vLLM has kept of each layer, with loaders that write at once."""
    from vllm.model_executor.model_loader.reload import layerwise

    layers = list(module.modules())
    with _restored(x for layer in layers for x in (layer._parameters, layer._buffers)):
        for layer in layers:
            layerwise.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
        tensors = [
            x for x in (*module.parameters(), *module.buffers()) if hasattr(x, "weight_loader")
        ]
        with _restored(map(vars, tensors)):
            for tensor in tensors:
                tensor.weight_loader = layerwise._get_original_loader(tensor)
            yield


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


class VllmReceiver:
    memory_option = "--gpu-memory-utilization"

    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._config, self.device = module, config, device
        self._untied: Mapping[str, str] = {}
        """Names that the trainer ties to another, and that are weights of their own here."""
        self._places: dict[str, Tensor] = {}
        self._placed: object = None
        """Where the weights were when those views were taken."""

    def inspect(self, model: ModelSpec) -> str | None:
        direct, _ = reload_hooks()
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

    @cached_property
    def checkpoint(self) -> ModelSpec | None:
        with suppress(PydistError, TypeError, ValueError):
            values = json.loads(self._config.model_config.hf_config.to_json_string(use_diff=False))
            return model_of_config({key: x for key, x in values.items() if key != CONFIG_KEY})
        return None

    def _as_loaded(self) -> AbstractContextManager[None]:
        """Until it ends, the weights are as the loader knew them."""
        is_direct = reload_hooks()[0].reloads_directly(self._module)
        return (_as_loaded_directly if is_direct else _as_loaded_by_layers)(self._module)

    def trace(self, model: ModelSpec, kept: ModelSpec) -> Holding:
        with self._as_loaded():
            return trace(self._module, self._load, model, kept)

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._module.load_weights((_as_published(self._module, name), x) for name, x in tensors)

    def check(
        self,
        model: ModelSpec,
        holding: Holding,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        if self._config.model_config.runner_type == "generate":
            _refuse_untied_head(model, self.checkpoint, unused)
        module, filled = self._module, {held.name for held in holding.tensors}
        self._untied = {alias: target for alias, target in model.tied.items() if alias in filled}
        # After a start with no checkpoint there is no record. Scales need not be loaded, and nor
        # what the steps after loading derive.
        required = vars(module).get("_required_params") or [
            name
            for name, parameter in module.named_parameters()
            if not is_proven
            and name in vars(module).get("_ckpt_param_names", ())
            and parameter.numel() > 1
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
        with torch.inference_mode(False):
            reload_hooks()[1].start_reload(self._module)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        twins = {alias: tensors[name] for alias, name in self._untied.items() if name in tensors}
        with torch.no_grad():
            self._load({**tensors, **twins}.items())

    def finish(self, written: Sequence[str]) -> None:
        direct, lifecycle = reload_hooks()
        for name in written:
            direct.mark_loaded(self._module, name)
        lifecycle.finish_reload(self._module, self._config.model_config, self.device)
        if self._whereabouts(written) != self._placed:
            self._places = {}
