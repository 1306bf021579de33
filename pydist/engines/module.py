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

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import CONFIG_KEY, SCALE
from pydist.core.models.spec import ModelSpec
from pydist.engines.quantized.checkpoint import CALIBRATED, QuantizedCheckpoint, fp8_block
from pydist.engines.quantized.compression import Compression
from pydist.shell.checkpoints.reading import model_of_config
from pydist.tensors.weights.tracing import needing_values, trace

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

    def __init__(self, module: Any, model_config: Any, device: torch.device) -> None:
        self._module, self._model_config, self.device = module, model_config, device
        self._untied: Mapping[str, str] = {}
        """Names that the trainer ties to another, and that are weights of their own here."""
        self._places: dict[str, Tensor] = {}
        self._placed: object = None
        """Where the weights were when those views were taken."""
        self._compression: Compression | None = None
        self._calibration: dict[str, Tensor] = {}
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

    def _refuse_other_model(self, model: ModelSpec) -> None:
        # As dicts, since a config whose layers differ raises when it is asked for one size.
        ours = json.loads(model.config_json or "{}")
        ours, theirs = ours.get("text_config") or ours, self._model_config.hf_text_config.to_dict()
        for key in _SHAPING:
            if None not in (pair := (ours.get(key), theirs.get(key))) and pair[0] != pair[1]:
                raise PydistError(f"{key} is {pair[1]} there, and {pair[0]} on the trainer")

    @property
    def _stored_quantization(self) -> dict[str, Any]:
        configs = (self._model_config.hf_config, self._model_config.hf_text_config)
        return next(filter(None, (getattr(config, CONFIG_KEY, None) for config in configs)), {})

    @property
    def _block(self) -> Any:
        return fp8_block(self._stored_quantization)

    def _study_checkpoint(self, model: ModelSpec, place: str) -> None:
        if not (config := self._stored_quantization):
            return
        with self._as_loaded():
            own = QuantizedCheckpoint(self._module, place, self._model_config.revision)
        if not self._block:
            self._compression = own.compression(config, model, self._model_config.dtype)
        self._calibration = own.calibration(model, self.device)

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

    def _begin_loading(self) -> None:
        """An engine holds a layer's tensors until it has them all, so the scales come first."""
        if self._compression:
            self._compression.forget()
        if self._calibration:
            self.load(self._calibration)

    def _forget_moved(self) -> None:
        """Views would keep the memory that the weights have left."""
        if self._whereabouts(list(self._places)) != self._placed:
            self._places = {}
