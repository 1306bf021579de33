"""Asks transformers how a model's stored tensors become its live ones, by tracing its loader."""

import copy
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydist._patching import replaced_in_this_thread
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.models.converted import StoredPart
from pydist.integrations.torch.own_settings import OwnGenerator
from pydist.integrations.transformers import compat
from pydist.integrations.transformers.compat import TRANSFORMERS
from pydist.integrations.transformers.prediction import detach_mtp_models, prediction_sources
from pydist.weights.binding.modules import skeleton_of
from pydist.weights.tracing.ledger import key_of
from pydist.weights.tracing.tracer import Tracer

_ON_META_IN_THIS_THREAD = {"": "meta", "no module has this name": "disk"}
"""A device map. The loader uses no threads, which a trace would not see, if it has a disk in it."""
_EXCEPTION_LINE = re.compile(r"[\w.]+(Error|Values): ")
"""The line of a traceback that names the exception. The tracer's own is `NeedsValues`."""


class TracedSources(NamedTuple):
    """What transformers makes a model's live tensors from."""

    sources: dict[str, tuple[StoredPart, ...]]
    """The parts of each live tensor that the loader fills."""
    unsure: list[str]
    """The stored tensors that the loader would have transposed, had they not been square."""


def trace_loading(
    module: Any, stored: Headers, conversions: list[Any] | None = None
) -> TracedSources:
    """What `from_pretrained` would make of files that have the `stored` tensors.

    Args:
        module: A transformers model, which is not changed.
        stored: The shape and dtype of each stored tensor, by name.
        conversions: By default those that transformers has for the model's architecture.
    """
    TRANSFORMERS.require(*compat.CONVERSIONS)
    # This loader replaces parameters, so it is given a skeleton.
    skeleton = skeleton_of(module)
    mtp_models = detach_mtp_models(skeleton)
    if conversions is None:
        conversions = list(TRANSFORMERS.get(compat.CONVERSION_MAPPING)(skeleton))
    else:
        conversions = copy.deepcopy(conversions)
    load = TRANSFORMERS.get(compat.CONVERT_AND_LOAD)
    load_config = TRANSFORMERS.get(compat.LOAD_CONFIG)(
        weight_mapping=conversions, device_map=dict(_ON_META_IN_THIS_THREAD)
    )

    tracer = Tracer()
    stand_ins = {
        name: tracer.source(name, shape, getattr(torch, dtype))
        for name, (shape, dtype) in stored.items()
    }
    with _without_progress_bars(), _copying_on_use(), torch.no_grad(), tracer:
        report, _ = load(skeleton, stand_ins, load_config)
    _require_loaded(report)

    sources = {}
    for name, tensor in skeleton.state_dict().items():
        if isinstance(tensor, Tensor) and key_of(tensor) in tracer.ledgers and tensor.numel():
            sources[name] = _sources_of(name, tensor, tracer, stored)
    for name, parts in prediction_sources(skeleton, mtp_models, sources).items():
        if all(part.name is None or part.name in stored for part in parts):
            sources[name] = parts
    return TracedSources(sources, _maybe_transposed(conversions, sources))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    def no_bar(_: object, *arguments: Any, **options: Any) -> object:
        return logging.EmptyTqdm(*arguments, **options)

    with replaced_in_this_thread(type(logging.tqdm), "__call__", no_bar):
        yield


class _CopyOnUse:
    """Stands for a deep copy of an object, and makes that copy when it is first used."""

    def __init__(self, original: object) -> None:
        vars(self)["_original"] = original

    @cached_property
    def _copy(self) -> object:
        return copy.deepcopy(self._original)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._copy, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._copy, name, value)


@contextmanager
def _copying_on_use() -> Iterator[None]:
    """Spare the loader a third of its time on a mixture of experts.

    It copies a converter for every stored tensor, and uses one copy for each live tensor.
    """
    loading = sys.modules[TRANSFORMERS.get(compat.CONVERT_AND_LOAD).__module__]
    converter_class = TRANSFORMERS.get(compat.CONVERTER)

    def deepcopy(value: object, *memo: Any) -> object:
        is_converter = isinstance(value, converter_class) and not memo
        return _CopyOnUse(value) if is_converter else copy.deepcopy(value, *memo)

    if TRANSFORMERS.find(compat.LOADERS_DEEPCOPY) is None:
        yield
        return
    with replaced_in_this_thread(loading, "deepcopy", deepcopy):
        yield


def _require_loaded(report: Any) -> None:
    """Raise the first of the failures that the loader has put in its report."""
    if report.mismatched_keys:
        name, given, wanted = min(report.mismatched_keys)
        raise PydistError(f"{name} has shape {tuple(given)}, but the model says {tuple(wanted)}")
    if report.conversion_errors:
        name, traceback = next(iter(report.conversion_errors.items()))
        reason = next(filter(_EXCEPTION_LINE.match, traceback.splitlines()), traceback)
        raise PydistError(f"transformers cannot make {name}: {reason}")


def _sources_of(
    name: str, tensor: Tensor, tracer: Tracer, stored: Headers
) -> tuple[StoredPart, ...]:
    """The parts of a live tensor that the loader has filled: stored values, or zeros."""
    sources = []
    for origin, strided in tracer.read(tensor):
        if origin.fault or not (origin.names or origin.is_zero):
            raise PydistError(
                f"transformers computes {name} from {abbreviate(origin.names) or 'a constant'} "
                f"(by {origin.fault or 'filling it'}), and pydist only moves values"
            )
        if origin.names:
            stored_name = origin.names[0]
            stored_shape, _ = stored[stored_name]
            sources.append(StoredPart(stored_name, stored_shape, strided))
        else:
            sources.append(StoredPart(None, (), strided))
    return tuple(sources)


def _maybe_transposed(
    conversions: list[Any], sources: Mapping[str, tuple[StoredPart, ...]]
) -> list[str]:
    """The square stored tensors whose conversion transposes only if the shape calls for it."""
    names = []
    for conversion in conversions:
        # A renaming has no operations, and only a transpose has `check_dims`.
        for operation in getattr(conversion, "operations", ()):
            if not getattr(operation, "check_dims", False):
                continue
            for live_name, (source, *others) in sources.items():
                if others or not source.name:
                    continue
                is_target = any(re.search(p, live_name) for p in conversion.target_patterns)
                if is_target and source.shape[operation.dim0] == source.shape[operation.dim1]:
                    names.append(source.name)
    return names


def trace_saving(module: Any) -> TracedSources:
    """How the tensors that `save_pretrained` would write make up a model's live ones.

    A live tensor that is saved as it is has no sources in the result.
    """
    revert_conversions = TRANSFORMERS.get(compat.REVERT_CONVERSION)
    skeleton = skeleton_of(module)
    mtp_models = detach_mtp_models(skeleton)
    entries = skeleton.state_dict()
    live = {name: tensor for name, tensor in entries.items() if isinstance(tensor, Tensor)}
    with torch.no_grad():
        saved = revert_conversions(skeleton, live)
    if saved is live:
        return TracedSources(prediction_sources(skeleton, mtp_models, {}), [])

    stored = {
        name: (tuple(tensor.shape), dtype_name(tensor.dtype)) for name, tensor in saved.items()
    }
    unconverted = {name for name, tensor in saved.items() if tensor is live.get(name)}
    # A model that was loaded remembers the conversions that were used, and saving reverts those.
    # `trace_loading` checks that this is still the attribute's name.
    traced = trace_loading(module, stored, getattr(module, "_weight_conversions", None))

    loaded = unconverted | traced.sources.keys()
    if lost := [name for name, tensor in live.items() if tensor.numel() and name not in loaded]:
        raise PydistError(f"transformers would not load {abbreviate(lost)} from what it saves")
    sources = {name: parts for name, parts in traced.sources.items() if name not in unconverted}
    sources |= prediction_sources(skeleton, mtp_models, sources)
    return TracedSources(sources, traced.unsure)


def saved_of_ties(module: Any) -> Collection[str]:
    """The live names that `save_pretrained` keeps: one of each tied group."""
    remove_tied_weights = TRANSFORMERS.get(compat.REMOVE_TIED_WEIGHTS)
    skeleton = skeleton_of(module)
    detach_mtp_models(skeleton)
    try:
        return set(remove_tied_weights(skeleton.state_dict(), skeleton))
    except RuntimeError:  # It refuses ties that the class does not declare.
        return ()


def may_be_absent(module: Any, name: str) -> bool:
    """Whether `from_pretrained` makes a live tensor up, as a matter of course, if files lack it."""
    patterns = TRANSFORMERS.read(module, "_keys_to_ignore_on_load_missing") or ()
    unsaved = TRANSFORMERS.read(module, "_keys_to_ignore_on_save") or ()
    return name in unsaved or any(re.search(pattern, name) for pattern in patterns)


class _BlankTensor(NamedTuple):
    """A tensor of zeros that was put into a skeleton, to see what initialising makes of it."""

    owner: nn.Module
    key: str
    tensor: Tensor
    version: int

    def initial_value(self) -> Tensor | None:
        """What the owner now has under the key, or None if initialising did not set it."""
        value: Tensor = getattr(self.owner, self.key)
        if value.is_meta:
            return None
        # A write through `.data` changes no version, and shows only in the values.
        is_set = value is not self.tensor or value._version != self.version or value.any()
        return value.detach() if is_set else None


def _put_blank(skeleton: nn.Module, name: str) -> _BlankTensor:
    owner_path, _, key = name.rpartition(".")
    owner = skeleton.get_submodule(owner_path)
    meta = getattr(owner, key)
    tensor = torch.zeros(meta.shape, dtype=meta.dtype, device="cpu")
    if key in owner._parameters:
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(owner, key, tensor)
    return _BlankTensor(owner, key, tensor, tensor._version)


def initial_values(module: Any, names: Collection[str]) -> dict[str, Tensor]:
    """What `from_pretrained` gives the named tensors if it does not load them.

    A tensor that it would not set at all is left out.
    """
    skeleton = skeleton_of(module)
    # transformers passes over the tensors that have this mark, and so sets only the blanks.
    for tensor in (*skeleton.parameters(), *skeleton.buffers()):
        tensor._is_hf_initialized = True
    with torch.inference_mode(False):
        blanks = {name: _put_blank(skeleton, name) for name in names}
        # Every rank must draw the same numbers, and the caller's own must not change.
        with OwnGenerator(seed=0), torch.device("cpu"):
            skeleton.initialize_weights()
    values = {name: blank.initial_value() for name, blank in blanks.items()}
    return {name: value for name, value in values.items() if value is not None}
