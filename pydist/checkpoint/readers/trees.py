"""Finds the entries of a checkpoint that another library has saved as one nested mapping.

An entry is asked for by the end of its path: "model" finds `app.model`, and "critic.model" finds
`app.critic.model`. A name that fits two entries is refused, and never settled by their order.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

StateTree: TypeAlias = dict[Any, Any]
"""A saved state. Its leaves are `ChunkedTensor`s, `LazyValue`s and plain values."""
TreePath: TypeAlias = tuple[Any, ...]
"""The path of a node in a tree."""
ChunkedTensors: TypeAlias = Mapping[str, ChunkedTensor]
"""Tensors by their names in a `state_dict()`."""

EXTRA_STATE = "_extra_state"


class LazyValue(NamedTuple):
    """A value in a tree that is read only if it is asked for."""

    read: Callable[[], Any]


def dotted(keys: TreePath) -> str:
    """A path as a user writes it, such as "critic.model"."""
    return ".".join(map(str, keys))


def is_optimizer(node: object) -> bool:
    """Whether a node is an optimizer's `state_dict()`."""
    return isinstance(node, dict) and "param_groups" in node


def nodes_of(tree: StateTree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Every node with its path, the outer ones first. An optimizer's state is not looked into."""
    for key, node in tree.items():
        yield (*path, key), node
    for key, node in tree.items():
        if isinstance(node, dict) and not is_optimizer(node):
            yield from nodes_of(node, (*path, key))


def tensors_in(node: object) -> dict[str, ChunkedTensor]:
    """The tensors that are a node's direct children."""
    if not isinstance(node, dict):
        return {}
    return {str(name): item for name, item in node.items() if isinstance(item, ChunkedTensor)}


def _ends_with(keys: TreePath, name: str) -> bool:
    """Whether a dotted name spells the last keys of a path."""
    return any(dotted(keys[start:]) == name for start in reversed(range(len(keys))))


def fitting(name: str, paths: Collection[TreePath]) -> list[TreePath]:
    """The paths that a name may stand for.

    As with variables, an entry hides those of its name that lie within its neighbours: `app.step`
    hides `app.scheduler.step`. `actor.model` does not hide `critic.model`.
    """
    matches = [keys for keys in paths if _ends_with(keys, name)]
    for keys in matches:
        scope = keys[:-1]
        others = [other for other in matches if other != keys]
        if all(len(other) > len(keys) and other[: len(scope)] == scope for other in others):
            return [keys]
    return matches


def find(name: str, paths: Collection[TreePath], folder: StoredPath) -> TreePath | None:
    """The one path that a name stands for, or None if it fits none."""
    matches = fitting(name, paths)
    if len(matches) > 1:
        raise PydistError(
            f"{folder} has several entries called {name!r}: {abbreviate(map(dotted, matches))}. "
            f"Give the one that is meant by its path, such as {dotted(matches[-1])!r}: as the "
            "name in "
            "load_state's state, or else with entry= (--entry on the command line)"
        )
    return matches[0] if matches else None


def _with_tensors(tree: StateTree) -> dict[TreePath, ChunkedTensors]:
    """The nodes that have tensors of their own, which may be the tree itself."""
    tensors_by_path: dict[TreePath, ChunkedTensors] = {}
    for keys, node in [((), tree), *nodes_of(tree)]:
        tensors = tensors_in(node)
        if tensors:
            tensors_by_path[keys] = tensors
    return tensors_by_path


def modules_of(tree: StateTree) -> list[TreePath]:
    """The nodes that look like a module's `state_dict()`.

    A generator's state has tensors too, but no dots in their names.
    """
    candidates = _with_tensors(tree)
    modules = []
    for keys, tensors in candidates.items():
        if any("." in name for name in tensors):
            modules.append(keys)
    if modules:
        return modules
    # A module with no submodules has no dots in its names either.
    return [keys for keys in candidates if not dotted(keys).endswith(EXTRA_STATE)]


def module_in(tree: StateTree, name: str, folder: StoredPath) -> tuple[TreePath, ChunkedTensors]:
    """The module of that name. A lone module is also "model", whatever it was saved as."""
    candidates = _with_tensors(tree)
    keys = find(name, candidates, folder)
    if keys is not None:
        return keys, candidates[keys]

    modules = modules_of(tree)
    if name == "model" and len(modules) == 1:
        return modules[0], candidates[modules[0]]
    message = f"{folder} has no module called {name!r}"
    if modules:
        message += (
            f"; it has {abbreviate(map(dotted, modules))}. Give one of those as the name in "
            "load_state's state, or else with entry= (--entry on the command line)"
        )
    raise PydistError(message)
