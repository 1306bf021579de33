"""Finds the entries of a checkpoint that another library has saved as one nested mapping.

An entry is asked for by the end of its path: "model" finds `app.model`, and "critic.model" finds
`app.critic.model`. A name that fits two entries is refused, and never settled by their order.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.readers.chunks import Chunked
from pydist.core.errors import PydistError, some

Tree: TypeAlias = dict[Any, Any]
Keys: TypeAlias = tuple[Any, ...]
"""The path of a node in a tree."""
Tensors: TypeAlias = Mapping[str, Chunked]

EXTRA_STATE = "_extra_state"


class Later(NamedTuple):
    """A value in a tree that is read only if it is asked for."""

    read: Callable[[], Any]


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def is_optimizer(node: object) -> bool:
    return isinstance(node, dict) and "param_groups" in node


def nodes_of(tree: Tree, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every node with its path, the outer ones first. An optimizer's state is not looked into."""
    for key, node in tree.items():
        yield (*path, key), node
    for key, node in tree.items():
        if isinstance(node, dict) and not is_optimizer(node):
            yield from nodes_of(node, (*path, key))


def tensors_in(node: object) -> dict[str, Chunked]:
    items = node.items() if isinstance(node, dict) else ()
    return {str(name): item for name, item in items if isinstance(item, Chunked)}


def fitting(name: str, paths: Collection[Keys]) -> list[Keys]:
    """The paths that a name may stand for.

    As with variables, an entry hides those of its name that lie within its neighbours: `app.step`
    hides `app.scheduler.step`. `actor.model` does not hide `critic.model`.
    """
    matches = [
        keys
        for keys in paths
        if any(dotted(keys[start:]) == name for start in reversed(range(len(keys))))
    ]
    for keys in matches:
        scope = keys[:-1]
        others = [other for other in matches if other != keys]
        if all(len(other) > len(keys) and other[: len(scope)] == scope for other in others):
            return [keys]
    return matches


def find(name: str, paths: Collection[Keys], folder: Path) -> Keys | None:
    """The one path that a name stands for, or None if it fits none."""
    matches = fitting(name, paths)
    if len(matches) > 1:
        raise PydistError(
            f"{folder} has several entries called {name!r}: {some(map(dotted, matches))}. Give the "
            f"one that is meant by its path, such as {dotted(matches[-1])!r}: as the name in "
            "load_state's state, or else with entry= (--entry on the command line)"
        )
    return matches[0] if matches else None


def _with_tensors(tree: Tree) -> dict[Keys, Tensors]:
    """The nodes that have tensors of their own, which may be the tree itself."""
    nodes = [((), tree), *nodes_of(tree)]
    return {keys: tensors for keys, node in nodes if (tensors := tensors_in(node))}


def modules_of(tree: Tree) -> list[Keys]:
    """The nodes that look like a module's `state_dict()`.

    A generator's state has tensors too, but no dots in their names.
    """
    found = _with_tensors(tree)
    nested = [keys for keys, tensors in found.items() if any("." in name for name in tensors)]
    return nested or [keys for keys in found if not dotted(keys).endswith(EXTRA_STATE)]


def module_in(tree: Tree, name: str, folder: Path) -> tuple[Keys, Tensors]:
    """The module of that name. A lone module is also "model", whatever it was saved as."""
    found = _with_tensors(tree)
    keys = find(name, found, folder)
    if keys is not None:
        return keys, found[keys]

    modules = modules_of(tree)
    if name == "model" and len(modules) == 1:
        return modules[0], found[modules[0]]
    message = f"{folder} has no module called {name!r}"
    if modules:
        message += (
            f"; it has {some(map(dotted, modules))}. Give one of those as the name in load_state's "
            "state, or else with entry= (--entry on the command line)"
        )
    raise PydistError(message)
