"""Tells what an entry of a training state is, and gets and sets the state of the simple kinds."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from pydist.checkpoint.formats.training_state import MODEL, Kind
from pydist.checkpoint.state.entries.optimizers import is_optimizer
from pydist.integrations.megatron import module as megatron

_GENERATORS = (
    ("get_state", "set_state"),  # torch's and numpy's
    ("getstate", "setstate"),  # Python's
    ("get_rng_state", "set_rng_state"),  # the modules torch and torch.cuda
    ("get_states", "set_states"),  # Megatron's tracker
)


class Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def access_to(value: Any) -> Access | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Access(lambda: bits.state, partial(setattr, bits, "state"))
    for names in (("state_dict", "load_state_dict"), *_GENERATORS):
        if all(callable(getattr(value, name, None)) for name in names):
            return Access(*(getattr(value, name) for name in names))
    return None


def parts_of(value: object, depth: int = 2) -> list[Any]:
    """An object, and those that it wraps: its attributes, and theirs."""
    parts = [value]
    is_whole = isinstance(value, nn.Module | ModuleType | type) or is_optimizer(value)
    if depth and not is_whole:
        for attribute in getattr(value, "__dict__", {}).values():
            parts += parts_of(attribute, depth - 1)
    return parts


def kind_of(name: str, value: object) -> Kind:
    is_weights = isinstance(megatron.as_one_module(value), nn.Module | nn.Parameter)
    if is_weights or (name == MODEL and isinstance(value, Mapping)):
        return "module"
    if is_optimizer(value):
        return "optimizer"
    if access_to(value) is None:
        return "value"
    return "object" if hasattr(value, "load_state_dict") else "generator"
