"""The common part of receivers whose model is a torch module with a Hugging Face config."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from pydist.checkpoint.readers.reading import model_of_config
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import CONFIG_KEY, SCALE
from pydist.core.models.spec import ModelSpec
from pydist.integrations.transformers.same_function import check_same_function
from pydist.serving.protocol.calibration import Limit
from pydist.serving.worker.addresses import Addresses
from pydist.serving.worker.quantized.checkpoint import (
    CALIBRATED,
    OF_CACHE,
    OF_INPUTS,
    QuantizedCheckpoint,
    fp8_block,
)
from pydist.serving.worker.quantized.compression import Compression
from pydist.weights.tracing.loaders import needing_values, trace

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

_SHOWN_BY_TENSORS = ("attention_bias", "mlp_bias", "qkv_bias", "num_hidden_layers")
"""Settings whose difference the trace finds, and names by the very tensors."""
_SET_FOR_POOLING = ("is_causal", "position_embedding_type")
"""Settings that engines rewrite in an encoder's config, to say what its class does anyway."""


@contextmanager
def restored(owners: Iterable[dict[str, Any]]) -> Iterator[None]:
    saved = [(attributes, dict(attributes)) for attributes in owners]
    try:
        yield
    finally:
        for attributes, contents in saved:
            attributes.clear()
            attributes.update(contents)


@contextmanager
def views_restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Each tensor gets back its memory, its shape and its attributes."""
    data = [tensor.data for tensor in tensors]
    with restored(map(vars, tensors)):
        try:
            yield
        finally:
            for tensor, before in zip(tensors, data, strict=True):
                tensor.data = before


def _refuse_untied_head(model: ModelSpec, checkpoint: ModelSpec | None, unused: Set[str]) -> None:
    """A loader that ties them skips the head, or writes it over the embedding."""
    ties = {name for pair in checkpoint.tied.items() for name in pair} if checkpoint else set()
    heads = [
        x
        for x in model.shapes
        if f".{x}".endswith(".lm_head.weight") or (checkpoint and x in checkpoint.tied)
    ]
    if heads and not unused.isdisjoint([*heads, *ties]):
        raise PydistError(
            f"its head is its embedding, and the trainer has a {heads[0]} apart. After to_empty(), "
            "call tie_weights(); with an adapter on either, set peft's ensure_weight_tying"
        )


class ModuleReceiver(ABC):
    doubt: str | None = None
    _own_settings: tuple[str, ...] = ()
    """Settings that the engine chooses for itself, so that no config could make them agree."""

    def __init__(self, module: Any, model_config: Any, device: torch.device) -> None:
        self._module, self._model_config, self.device = module, model_config, device
        self._untied: Mapping[str, str] = {}
        """Names that the trainer ties to another, and that are weights of their own here."""
        self._places: dict[str, Tensor] = {}
        self._placed: object = None
        """Where the weights were when those views were taken."""
        self._compression: Compression | None = None
        self._calibration: dict[str, Tensor] = {}
        self._limits: list[Limit] = []
        self._addresses = Addresses(module, device)
        self._traces = lru_cache(8)(self._trace)

    @abstractmethod
    def _as_loaded(self) -> AbstractContextManager[None]:
        """Until it ends, the weights are as the loader knew them. Their values do not change."""

    @abstractmethod
    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None: ...

    @abstractmethod
    def _required(self, *, is_proven: bool) -> Iterable[str]:
        """The weights that a load must fill."""

    @property
    @abstractmethod
    def _has_head(self) -> bool: ...

    @property
    @abstractmethod
    def _has_graphs(self) -> bool:
        """Whether the engine replays CUDA graphs, which keep the addresses that they captured."""

    @property
    @abstractmethod
    def _max_length(self) -> int:
        """The longest sequence that the engine accepts."""

    @property
    @abstractmethod
    def _quantizes_cache(self) -> bool:
        """Whether the KV cache is held as codes, so that its scales count."""

    @property
    def _has_cache_scales_apart(self) -> bool:
        """Whether the KV cache's scales came from another file than the checkpoint's."""
        return False

    @abstractmethod
    def _inspect(self, model: ModelSpec) -> str | None:
        """The engine's own part of `inspect`."""

    @abstractmethod
    def _begin(self) -> None:
        """Bring the weights into the form that the loader knew."""

    @abstractmethod
    def _finish(self, written: Sequence[str]) -> None:
        """Run the engine's steps after loading. They may move tensors."""

    def _running_config(self) -> dict[str, Any]:
        """The config by which the engine computes, with its user's overrides."""
        config: dict[str, Any] = self._model_config.hf_config.to_dict()
        return config

    def inspect(
        self, model: ModelSpec, configs: Sequence[str] = (), allow_different: Sequence[str] = ()
    ) -> str | None:
        self._refuse_other_sizes(model, allow_different)
        allowed = [*allow_different, *_SHOWN_BY_TENSORS, *self._own_settings]
        if not self._has_head:
            allowed += _SET_FOR_POOLING
        for config in configs:
            check_same_function(
                config,
                self._running_config(),
                sides=("the trainer", "the engine"),
                allow_different=allowed,
                max_length=self._max_length,
            )
        return self._inspect(model)

    def _refuse_other_sizes(self, model: ModelSpec, allow_different: Sequence[str]) -> None:
        # As dicts, since a config whose layers differ raises when it is asked for one size.
        trainers = json.loads(model.config_json or "{}")
        trainers = trainers.get("text_config") or trainers
        engines = self._model_config.hf_text_config.to_dict()
        for key in _SHAPING:
            # An engine may run only the first layers. No other size can differ and be right.
            if key == "num_hidden_layers" and key in allow_different:
                continue
            ours, theirs = trainers.get(key), engines.get(key)
            if ours is not None and theirs is not None and ours != theirs:
                raise PydistError(
                    f"{key} is {theirs} there, and {ours} on the trainer; "
                    "start the engine with the trainer's config"
                )

    @property
    def _stored_quantization(self) -> dict[str, Any]:
        configs = (self._model_config.hf_config, self._model_config.hf_text_config)
        return next(filter(None, (getattr(config, CONFIG_KEY, None) for config in configs)), {})

    @property
    def _block(self) -> Any:
        return fp8_block(self._stored_quantization)

    def _study_checkpoint(self, model: ModelSpec, place: str) -> None:
        """Learn from the engine's files how to quantise new weights, and which scales stay."""
        config = self._stored_quantization
        if not config and not self._has_cache_scales_apart:
            return
        with self._as_loaded():
            own = QuantizedCheckpoint(self._module, place, self._model_config.revision)
        if config and not self._block:
            self._compression = own.compression(config, model, self._model_config.dtype)
        if config:
            self._calibration = own.calibration(model, self.device)

        input_scales = [name for name in self._calibration if OF_INPUTS.search(name)]
        cache_scales: list[str] | None = [x for x in self._calibration if OF_CACHE.search(x)]
        if self._has_cache_scales_apart:
            cache_scales = None
        if cache_scales != [] and not self._quantizes_cache:
            cache_scales = []
        self._limits = own.limits(model, input_scales, cache_scales)

    def limits(self) -> Sequence[Limit]:
        return self._limits

    def compressed(self, model: ModelSpec) -> ModelSpec | None:
        return self._compression.stored(model) if self._compression else None

    @cached_property
    def checkpoint(self) -> ModelSpec | None:
        with suppress(PydistError, TypeError, ValueError):
            values = json.loads(self._model_config.hf_config.to_json_string(use_diff=False))
            return model_of_config({key: x for key, x in values.items() if key != CONFIG_KEY})
        return None

    def trace(self, model: ModelSpec, kept: ModelSpec) -> Holding:
        """A trainer that comes back gets what the last one got, while the module is as it was."""
        tensors = self._module.state_dict(keep_vars=True).items()
        form = tuple((name, x.shape, x.dtype) for name, x in tensors if isinstance(x, Tensor))
        found = self._traces(model, kept, form)
        if isinstance(found, PydistError):
            raise found.with_traceback(None)
        return found

    def _trace(self, model: ModelSpec, kept: ModelSpec, form: object) -> Holding | PydistError:
        try:
            with self._as_loaded():
                return trace(self._module, self._load, model, kept)
        except PydistError as error:
            if not needing_values(error):
                raise
            return error.with_traceback(None)

    def check(
        self,
        model: ModelSpec,
        holding: Holding,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        if self._has_head:
            _refuse_untied_head(model, self.checkpoint, unused)
        filled = {held.name for held in holding.tensors}
        self._untied = {alias: target for alias, target in model.tied.items() if alias in filled}
        missing = sorted({*self._required(is_proven=is_proven)} & {*holding.others})
        missing = [name for name in missing if not (self._calibration and CALIBRATED.search(name))]
        if is_whole and missing:
            raise PydistError(f"the trainer has nothing that loads into {some(missing)}")
        if self._compression:
            return
        # Its loader would cast a plain tensor to FP8 with no scale.
        partial = {holding.tensors[i].name for i in holding.untouched.rows[:, 1:2].ravel().tolist()}
        left = {*holding.others, *(() if is_whole else partial)}
        for name, weight in self._module.named_parameters():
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

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        twins = {alias: tensors[name] for alias, name in self._untied.items() if name in tensors}
        tensors = {**tensors, **twins}
        with torch.no_grad():
            self._load_stored(self._compression.compress(tensors) if self._compression else tensors)

    def _load_stored(self, tensors: Mapping[str, Tensor]) -> None:
        self._load(tensors.items())

    def begin(self) -> None:
        self._addresses.note()
        self._begin()
        if self._compression:
            self._compression.forget()
        # An engine holds a layer's tensors until it has them all, so the scales come first.
        if self._calibration:
            self.load(self._calibration)

    def finish(self, written: Sequence[str]) -> None:
        self._finish(written)
        self._addresses.restore(has_graphs=self._has_graphs)
        # Views would keep the memory that the weights have left.
        if self._whereabouts(list(self._places)) != self._placed:
            self._places = {}
