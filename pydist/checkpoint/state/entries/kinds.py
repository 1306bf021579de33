"""Tells what kind of thing each entry of a training state is, and what an entry wraps."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from pydist.checkpoint.formats.training_state import MODEL, EntryKind
from pydist.checkpoint.state.entries.wrappers import is_optimizer
from pydist.integrations.megatron import module as megatron
from pydist.shell.packing import state_accessors


def entry_kind(name: str, value: object) -> EntryKind:
    """The kind of an entry, which decides how it is saved and loaded.

    A lone parameter counts as a module, and so does a mapping of tensors that is called "model".
    """
    if isinstance(megatron.as_one_module(value), nn.Module | nn.Parameter):
        return "module"
    if name == MODEL and isinstance(value, Mapping):
        return "module"
    if is_optimizer(value):
        return "optimizer"
    if state_accessors(value) is None:
        return "value"
    return "object" if hasattr(value, "load_state_dict") else "generator"


def objects_within(value: object, depth: int = 2) -> list[Any]:
    """An object and those that it may wrap: its attributes, and their attributes.

    This finds the loader or the optimizer inside a wrapper, such as one of accelerate's.
    """
    objects = [value]
    is_leaf = isinstance(value, nn.Module | ModuleType | type) or is_optimizer(value)
    if depth > 0 and not is_leaf:
        for attribute in getattr(value, "__dict__", {}).values():
            objects += objects_within(attribute, depth - 1)
    return objects
