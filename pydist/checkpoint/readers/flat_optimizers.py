"""Undoes DCP's `flatten_optimizer_state_dict`, which torchtitan and transformers use.

A flattened optimizer has the keys "state.<parameter>.<item>" and "param_groups.<parameter>.<key>",
so each parameter has a copy of its group's settings. The parameters' names have dots too, but a
setting's key has none, which tells where a name ends.
"""

from collections.abc import Callable, Collection
from typing import Any

from pydist.checkpoint.readers.trees import StateTree
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError


def _split_name(key: str, names: Collection[str]) -> tuple[str, str] | None:
    """The longest of the parameters' `names` that a key begins with, and the rest of the key."""
    name = key
    while "." in name:
        name = name.rpartition(".")[0]
        if name in names:
            return name, key[len(name) + 1 :]
    return None


def _as_numbers(setting: Any) -> Any:
    """A setting in a form whose `repr` is exact. That of a tensor is rounded."""
    if isinstance(setting, list | tuple):
        return [_as_numbers(item) for item in setting]
    return setting.tolist() if hasattr(setting, "tolist") else setting


def unflattened_optimizer(
    node: StateTree, read: Callable[[Any, str], Any], folder: StoredPath
) -> StateTree:
    """The optimizer's `state_dict()`, by names. Parameters with equal settings share a group.

    `read` gives the value of a node, and takes its name for errors.
    """
    settings_by_name: dict[str, StateTree] = {}
    for key, item in node.items():
        if str(key).startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            if setting != "param_names":
                settings_by_name.setdefault(name, {})[setting] = read(item, key)

    groups: dict[str, StateTree] = {}
    for name, settings in settings_by_name.items():
        exact = {key: _as_numbers(value) for key, value in settings.items()}
        group = groups.setdefault(repr(sorted(exact.items())), settings | {"params": []})
        group["params"].append(name)

    state: StateTree = {}
    for key in node:
        if str(key).startswith("param_groups."):
            continue
        owner = _split_name(str(key).removeprefix("state."), settings_by_name)
        if owner is None:
            raise PydistError(
                f"the optimizer in {folder} has {key}, which is in none of its groups"
            )
        name, item = owner
        state.setdefault(name, {})[item] = node[key]
    return {"state": state, "param_groups": list(groups.values())}
