"""The common part of receivers whose model is a torch module with a Hugging Face config."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from pydist.checkpoint.readers.reading import model_of_config
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.block_fp8 import QUANTIZATION_KEY, SCALE_SUFFIX, BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.core.values import EMPTY
from pydist.integrations.transformers.same_function import check_same_function
from pydist.serving.protocol.calibration import ScaleLimit
from pydist.serving.worker.addresses import Addresses
from pydist.serving.worker.coverage import partly_filled
from pydist.serving.worker.quantized.checkpoint import (
    CALIBRATED,
    OF_CACHE,
    OF_INPUTS,
    QuantizedCheckpoint,
    fp8_block,
)
from pydist.serving.worker.quantized.compression import Compression
from pydist.weights.tracing.loaders import needing_values, trace

_SIZE_SETTINGS = (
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
"""Sizes that are compared apart: a loader cuts its share out, so it takes too large a tensor."""

_SHOWN_BY_TENSORS = ("attention_bias", "mlp_bias", "qkv_bias", "num_hidden_layers")
"""Settings whose difference the trace finds, and names by the very tensors."""
_SET_FOR_POOLING = ("is_causal", "position_embedding_type")
"""Settings that engines rewrite in an encoder's config, to say what its class does anyway."""


@contextmanager
def restored(owners: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Give each of these dicts its present contents back when the block ends."""
    saved = [(attributes, dict(attributes)) for attributes in owners]
    try:
        yield
    finally:
        for attributes, contents in saved:
            attributes.clear()
            attributes.update(contents)


@contextmanager
def views_restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Give each tensor its memory, its shape and its attributes back when the block ends."""
    data = [tensor.data for tensor in tensors]
    with restored(map(vars, tensors)):
        try:
            yield
        finally:
            for tensor, before in zip(tensors, data, strict=True):
                tensor.data = before


def dressed_as(values: Tensor, parameter: Tensor) -> Tensor:
    """Give `values` the class and the attributes of a parameter, such as its loader."""
    values.__class__ = type(parameter)
    values.__dict__ = dict(vars(parameter))
    return values


def _refuse_untied_head(model: ModelSpec, checkpoint: ModelSpec | None, unused: Set[str]) -> None:
    """Refuse a trainer that has a head of its own, for an engine that ties it to the embedding.

    Such an engine's loader skips the head, or writes it over the embedding.
    """
    ties: Mapping[str, str] = checkpoint.tied if checkpoint else {}
    heads = [
        name for name in model.shapes if f".{name}".endswith(".lm_head.weight") or name in ties
    ]
    if heads and not unused.isdisjoint([*heads, *ties.keys(), *ties.values()]):
        raise PydistError(
            f"its head is its embedding, and the trainer has a {heads[0]} apart. After to_empty(), "
            "call tie_weights(); with an adapter on either, set peft's ensure_weight_tying"
        )


def weight_at(module: Any, name: str) -> Tensor:
    """A module's tensor with that dotted name. This runs in every pause, for every weight."""
    *path, last = name.split(".")
    for key in path:
        # `getattr` would reach a submodule only through torch's slow `__getattr__`.
        child = vars(module).get("_modules", EMPTY).get(key)
        module = getattr(module, key) if child is None else child
    weight: Tensor = getattr(module, last)
    return weight


class ModuleReceiver(ABC):
    """A `Receiver` for a torch module. An engine's subclass fills in the abstract methods.

    `model_config` is the engine's own object, with `hf_config`, `hf_text_config`, `dtype` and
    `revision`. The public methods are described in `Receiver`.
    """

    memory_option: str
    doubt: str | None = None
    _own_settings: tuple[str, ...] = ()
    """Settings that the engine chooses for itself, so that no config could make them agree."""

    def __init__(self, module: Any, model_config: Any, device: torch.device) -> None:
        self._module = module
        self._model_config = model_config
        self.device = device
        self._untied: Mapping[str, str] = {}
        """Names that the trainer ties to another, and that are weights of their own here."""
        self._views: dict[str, Tensor] = {}
        """The last result of `weight_views`."""
        self._viewed_identities: object = None
        """What and where the weights were when those views were taken."""
        self._compression: Compression | None = None
        self._calibration: dict[str, Tensor] = {}
        """The checkpoint's static scales, which are loaded again in each update."""
        self._limits: list[ScaleLimit] = []
        self._addresses = Addresses(module, device)
        self._cached_trace = lru_cache(8)(self._trace)

    @abstractmethod
    def scheme(self) -> BlockFp8 | None:
        """As in `Receiver`."""

    @abstractmethod
    def _as_loaded(self) -> AbstractContextManager[None]:
        """In this block, the weights have the form that the loader knew. No value changes."""

    @abstractmethod
    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Call the engine's loader."""

    @abstractmethod
    def _required(self, *, is_proven: bool) -> Iterable[str]:
        """The weights that a load must fill."""

    @property
    @abstractmethod
    def _has_head(self) -> bool:
        """Whether the engine generates tokens, as opposed to pooling."""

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
        self.require_same_function(model.config_json, configs, allow_different)
        self._addresses.search()
        return self._inspect(model)

    def require_same_function(
        self, described: str | None, configs: Sequence[str], allow_different: Sequence[str]
    ) -> None:
        """Refuse a trainer that computes otherwise. `described` is the JSON that has its sizes."""
        self._refuse_other_sizes(described, allow_different)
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

    def _refuse_other_sizes(self, config_json: str | None, allow_different: Sequence[str]) -> None:
        """Refuse a trainer whose config has other sizes than the engine's."""
        # As dicts, since a config whose layers differ raises when it is asked for one size.
        trainer_config = json.loads(config_json or "{}")
        trainer_config = trainer_config.get("text_config") or trainer_config
        engine_config = self._model_config.hf_text_config.to_dict()
        for key in _SIZE_SETTINGS:
            # An engine may run only the first layers. No other size can differ and be right.
            if key == "num_hidden_layers" and key in allow_different:
                continue
            trainer_size = trainer_config.get(key)
            engine_size = engine_config.get(key)
            if None not in (trainer_size, engine_size) and trainer_size != engine_size:
                raise PydistError(
                    f"{key} is {engine_size} there, and {trainer_size} on the trainer; "
                    "start the engine with the trainer's config"
                )

    @property
    def _stored_quantization(self) -> dict[str, Any]:
        """The `quantization_config` of the engine's checkpoint. Empty if that is plain."""
        for config in (self._model_config.hf_config, self._model_config.hf_text_config):
            quantization: dict[str, Any] | None = getattr(config, QUANTIZATION_KEY, None)
            if quantization:
                return quantization
        return {}

    @property
    def _block(self) -> Any:
        """The shape of a block, if the engine's checkpoint is in block FP8."""
        return fp8_block(self._stored_quantization)

    def _study_checkpoint(self, model: ModelSpec, model_path: str) -> None:
        """Learn from the engine's files how to quantise new weights, and which scales stay."""
        config = self._stored_quantization
        if not config and not self._has_cache_scales_apart:
            return
        with self._as_loaded():
            files = QuantizedCheckpoint(self._module, model_path, self._model_config.revision)
        if config and not self._block:
            self._compression = files.compression(config, model, self._model_config.dtype)
        if config:
            self._calibration = files.calibration(model, self.device)

        input_scales = list(filter(OF_INPUTS.search, self._calibration))
        cache_scales: list[str] | None = list(filter(OF_CACHE.search, self._calibration))
        if self._has_cache_scales_apart:
            cache_scales = None  # Every layer has some.
        if cache_scales != [] and not self._quantizes_cache:
            cache_scales = []
        self._limits = files.limits(model, input_scales, cache_scales)

    def limits(self) -> Sequence[ScaleLimit]:
        return self._limits

    def compressed(self, model: ModelSpec) -> ModelSpec | None:
        return self._compression.stored(model) if self._compression else None

    @cached_property
    def checkpoint(self) -> ModelSpec | None:
        with suppress(PydistError, TypeError, ValueError):
            values = json.loads(self._model_config.hf_config.to_json_string(use_diff=False))
            values.pop(QUANTIZATION_KEY, None)
            return model_of_config(values)
        return None

    def trace(self, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
        # A trainer that comes back gets what the last one got, while the module has the same form.
        form = tuple(
            (name, weight.shape, weight.dtype)
            for name, weight in self._module.state_dict(keep_vars=True).items()
            if isinstance(weight, Tensor)
        )
        result = self._cached_trace(model, kept, form)
        if isinstance(result, PydistError):
            raise result.with_traceback(None)
        return result

    def _trace(
        self, model: ModelSpec, kept: ModelSpec, form: object
    ) -> ShardMetadata | PydistError:
        """Trace the loader. `form` is only a key of the cache.

        The error that names computed tensors is returned, so that it is cached too.
        """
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
        holding: ShardMetadata,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        if self._has_head:
            _refuse_untied_head(model, self.checkpoint, unused)
        filled = {held.name for held in holding.tensors}
        self._untied = {alias: target for alias, target in model.tied.items() if alias in filled}

        # `holding.others` has the weights that the trace did not write at all.
        missing = sorted(set(self._required(is_proven=is_proven)) & set(holding.others))
        if self._calibration:
            missing = [name for name in missing if not CALIBRATED.search(name)]
        if is_whole and missing:
            raise PydistError(f"the trainer has nothing that loads into {abbreviate(missing)}")
        if not self._compression:
            self._refuse_untraced_fp8(holding, is_whole=is_whole)

    def _refuse_untraced_fp8(self, holding: ShardMetadata, *, is_whole: bool) -> None:
        """Refuse FP8 weights that are left to the loader, which would cast with no scale."""
        partly_traced = partly_filled(holding)
        untraced = set(holding.others)
        if not is_whole:
            untraced |= partly_traced
        for name, weight in self._module.named_parameters():
            if name not in untraced:
                continue
            is_unwritten_scale = name.endswith(SCALE_SUFFIX) and name not in partly_traced
            if weight.dtype == torch.float8_e4m3fn or is_unwritten_scale:
                raise PydistError(f"its {name} is block FP8, and pydist cannot trace its loading")

    def _identities(self, names: Sequence[str]) -> list[tuple[int, int]]:
        """The object and the address of each of those weights."""
        weights = (weight_at(self._module, name) for name in names)
        return [(id(weight), weight.data_ptr()) for weight in weights]

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        identities = self._identities(names)
        if identities != self._viewed_identities or list(self._views) != names:
            with self._as_loaded():
                self._views = {name: weight_at(self._module, name).detach() for name in names}
            self._viewed_identities = identities
        return self._views

    def live_weights(self) -> Mapping[str, Tensor]:
        """As in `ShowsWeights`."""
        return dict(self._module.named_parameters())

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        aliases = {alias: tensors[name] for alias, name in self._untied.items() if name in tensors}
        tensors = {**tensors, **aliases}
        with torch.no_grad():
            if self._compression:
                tensors = self._compression.compress(tensors)
            self._load_stored(tensors)

    def _load_stored(self, tensors: Mapping[str, Tensor]) -> None:
        """Load tensors that are in the form in which the engine's checkpoint stores them."""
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
        if self._identities(list(self._views)) != self._viewed_identities:
            self._views = {}
