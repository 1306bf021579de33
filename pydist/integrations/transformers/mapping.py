"""Asks transformers how a model's stored tensors become its live ones, by tracing its loader."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydist._patching import replaced_in_this_thread
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.models.converted import Source
from pydist.integrations.torch.own_settings import OwnGenerator
from pydist.weights.binding.modules import skeleton_of
from pydist.weights.tracing.ledger import key_of
from pydist.weights.tracing.tracer import Tracer

_ON_META_IN_THIS_THREAD = {"": "meta", "no module has this name": "disk"}
"""A device map. The loader uses no threads, which a trace would not see, if it has a disk in it."""


class Naming(NamedTuple):
    sources: dict[str, tuple[Source, ...]]
    """For each live tensor that the loader fills."""
    unsure: list[str]
    """Stored tensors that it would have transposed, had they not been square."""


def _default_conversions(twin: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(twin))


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    def no_bar(_: object, *arguments: Any, **options: Any) -> object:
        return logging.EmptyTqdm(*arguments, **options)

    with replaced_in_this_thread(type(logging.tqdm), "__call__", no_bar):
        yield


def _unsure(conversions: list[Any], sources: Mapping[str, tuple[Source, ...]]) -> list[str]:
    return [
        source.name
        for conversion in conversions
        for step in getattr(conversion, "operations", ())
        if getattr(step, "check_dims", False)
        for name, (source, *others) in sources.items()
        if source.name
        and not others
        and any(re.search(p, name) for p in conversion.target_patterns)
        if source.shape[step.dim0] == source.shape[step.dim1]
    ]


def trace_loading(module: Any, stored: Headers, conversions: list[Any] | None = None) -> Naming:
    """What `from_pretrained` would make of such files."""
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    # This loader replaces parameters, so it is given a skeleton.
    twin, tracer = skeleton_of(module), Tracer()
    conversions = _default_conversions(twin) if conversions is None else copy.deepcopy(conversions)
    settings = LoadStateDictConfig(
        weight_mapping=conversions, device_map=dict(_ON_META_IN_THIS_THREAD)
    )
    tensors = {n: tracer.source(n, shape, getattr(torch, d)) for n, (shape, d) in stored.items()}
    with _without_progress_bars(), torch.no_grad(), tracer:
        report, _ = convert_and_load_state_dict_in_model(twin, tensors, settings)
    for name, given, wanted in sorted(report.mismatched_keys):
        raise PydistError(f"{name} has shape {tuple(given)}, but the model says {tuple(wanted)}")
    for name, reason in report.conversion_errors.items():
        lines = (line for line in reason.splitlines() if re.match(r"[\w.]+(Error|Values): ", line))
        raise PydistError(f"transformers cannot make {name}: {next(lines, reason)}")
    sources = {}
    for name, tensor in twin.state_dict().items():
        if isinstance(tensor, Tensor) and key_of(tensor) in tracer.ledgers and tensor.numel():
            entries = tracer.read(tensor)
            for origin in (o for o, _ in entries if o.fault or not (o.names or o.is_zero)):
                raise PydistError(
                    f"transformers computes {name} from {some(origin.names) or 'a constant'} "
                    f"(by {origin.fault or 'filling it'}), and pydist only moves values"
                )
            sources[name] = tuple(
                Source(o.names[0], stored[o.names[0]][0], run) if o.names else Source(None, (), run)
                for o, run in entries
            )
    return Naming(sources, _unsure(conversions, sources))


def trace_saving(module: Any) -> Naming:
    """How the tensors that `save_pretrained` would write make up the live ones."""
    from transformers.core_model_loading import revert_weight_conversion

    twin = skeleton_of(module)
    live = {n: tensor for n, tensor in twin.state_dict().items() if isinstance(tensor, Tensor)}
    with torch.no_grad():
        saved = revert_weight_conversion(twin, live)
    if saved is live:
        return Naming({}, [])
    stored = {name: (tuple(t.shape), dtype_name(t.dtype)) for name, t in saved.items()}
    same = {name for name, tensor in saved.items() if tensor is live.get(name)}
    naming = trace_loading(module, stored, getattr(module, "_weight_conversions", None))
    loaded = same | naming.sources.keys()
    if lost := [name for name, tensor in live.items() if tensor.numel() and name not in loaded]:
        raise PydistError(f"transformers would not load {some(lost)} from what it saves")
    return naming._replace(sources={n: s for n, s in naming.sources.items() if n not in same})


def saved_of_ties(module: Any) -> Collection[str]:
    """The live names that `save_pretrained` keeps: one of each tied group."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    twin = skeleton_of(module)
    try:
        return set(remove_tied_weights_from_state_dict(twin.state_dict(), twin))
    except RuntimeError:  # It refuses ties that the class does not declare.
        return ()


def may_be_absent(module: Any, name: str) -> bool:
    """Whether `from_pretrained` makes a live tensor up, as a matter of course, if files lack it."""
    patterns = module._keys_to_ignore_on_load_missing or ()
    unsaved = module._keys_to_ignore_on_save or ()
    return name in unsaved or any(re.search(pattern, name) for pattern in patterns)


def initial_values(module: Any, names: Collection[str]) -> dict[str, Tensor]:
    """What `from_pretrained` gives tensors that it does not load, for those that it sets at all."""
    twin, blanks = skeleton_of(module), {}
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor._is_hf_initialized = True
    with torch.inference_mode(False):
        for name in names:
            path, _, leaf = name.rpartition(".")
            meta = getattr(owner := twin.get_submodule(path), leaf)
            blank = torch.zeros(meta.shape, dtype=meta.dtype, device="cpu")
            blank = torch.nn.Parameter(blank, False) if leaf in owner._parameters else blank
            setattr(owner, leaf, blank)
            blanks[name] = owner, leaf, blank, blank._version
        # Every rank must draw the same numbers, and the caller's own must not change.
        with OwnGenerator(seed=0), torch.device("cpu"):
            twin.initialize_weights()
    return {
        name: value.detach()
        for name, (owner, leaf, blank, version) in blanks.items()
        if not (value := getattr(owner, leaf)).is_meta
        if value is not blank or blank._version != version or blank.any()
    }
