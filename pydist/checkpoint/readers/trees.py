"""Finds the entries of a checkpoint that another library has saved as one nested mapping.

An entry is asked for by the end of its path: "model" finds `app.model`, and "critic.model" finds
`app.critic.model`. A name that fits two entries is refused, and never settled by their order.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from pydist.checkpoint.formats.pickles import Record, unknown_record_error
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.nearby import advice_for_part
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

StateTree: TypeAlias = dict[Any, Any]
"""A saved state. Its leaves are `ChunkedTensor`s, `LazyValue`s and plain values."""
TreePath: TypeAlias = tuple[Any, ...]
"""The path of a node in a tree."""
ChunkedTensors: TypeAlias = Mapping[str, ChunkedTensor]
"""Tensors by their names in a `state_dict()`."""

EXTRA_STATE = "_extra_state"
_FLAT_PREFIXES = ("state.", "param_groups.")
GENERATORS = frozenset(["rng.cpu", "rng.cuda", "rng.numpy", "rng.random"])
"""The keys under which a reader puts one rank's global generators into its tree."""


class LazyValue(NamedTuple):
    """A value in a tree that is read only if it is asked for."""

    read: Callable[[], Any]
    nbytes: int = 0
    """Its size in the files, if that is known."""


class Unreadable(NamedTuple):
    """Stands in a tree for an entry that was saved, in a form that pydist does not read."""

    reason: str
    """The error for whoever asks for it."""


def resolved(node: Any) -> Any:
    """A node's value, which is read now if that was put off."""
    if isinstance(node, Unreadable):
        raise PydistError(node.reason)
    return node.read() if isinstance(node, LazyValue) else node


def dotted(keys: TreePath) -> str:
    """A path as a user writes it, such as "critic.model"."""
    return ".".join(map(str, keys))


def is_flat_optimizer(node: object) -> bool:
    """Whether a node is an optimizer's state with one key for each item of each parameter.

    DCP's `flatten_optimizer_state_dict` makes keys such as "param_groups.norm.weight.lr".
    """
    if not isinstance(node, dict) or not str(next(iter(node), "")).startswith(_FLAT_PREFIXES):
        return False
    return any(str(key).startswith(_FLAT_PREFIXES[1]) for key in reversed(node))


def is_optimizer(node: object) -> bool:
    """Whether a node is an optimizer's `state_dict()`."""
    return isinstance(node, dict) and ("param_groups" in node or is_flat_optimizer(node))


def children_of(node: object) -> Mapping[Any, Any]:
    """The items of a mapping, or those of a list of mappings by their indexes. Else none."""
    if isinstance(node, list) and all(isinstance(item, dict) for item in node):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def nodes_of(tree: object, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Every node with its path, the outer ones first. An optimizer's state is not looked into."""
    children = children_of(tree)
    for key, node in children.items():
        yield (*path, key), node
    for key, node in children.items():
        if isinstance(node, dict | list) and not is_optimizer(node):
            yield from nodes_of(node, (*path, key))


def node_at(tree: StateTree, keys: TreePath) -> Any:
    """The node that a path leads to."""
    node: Any = tree
    for key in keys:
        node = node[key]
    return node


def tensors_in(node: object) -> dict[str, ChunkedTensor]:
    """The tensors that are a node's direct children."""
    if not isinstance(node, dict):
        return {}
    return {str(name): item for name, item in node.items() if isinstance(item, ChunkedTensor)}


def module_tensors(state_dict: object, holder: object) -> dict[str, ChunkedTensor]:
    """The tensors in a module's saved `state_dict()`. None of them may be of an unknown class."""
    if not isinstance(state_dict, dict):
        raise PydistError(f"{holder} has no state_dict() of a module")
    for name, item in state_dict.items():
        if isinstance(item, Record) and not str(name).endswith(EXTRA_STATE):
            raise unknown_record_error(item, f"{name} in {holder}")
    return tensors_in(state_dict)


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
        if tensors and not is_optimizer(node):
            tensors_by_path[keys] = tensors
    return tensors_by_path


def _has_submodules(tensors: ChunkedTensors) -> bool:
    return any("." in name and name not in GENERATORS for name in tensors)


def modules_of(tree: StateTree) -> list[TreePath]:
    """The nodes that look like a module's `state_dict()`.

    A generator's state has tensors too, but no dots in their names.
    """
    candidates = _with_tensors(tree)
    modules = []
    for keys, tensors in candidates.items():
        if _has_submodules(tensors):
            modules.append(keys)
    if modules:
        return modules
    # A module with no submodules has no dots in its names either.
    return [keys for keys in candidates if not dotted(keys).endswith(EXTRA_STATE)]


def module_in(tree: StateTree, name: str, folder: StoredPath) -> tuple[TreePath, ChunkedTensors]:
    """The module of that name.

    A lone module is also "model", whatever it was saved as. So is one whose tensors lie at the top
    of the tree, among the other entries, as torchtitan's do.
    """
    candidates = _with_tensors(tree)
    if name == "model" and name not in tree and _has_submodules(candidates.get((), {})):
        return (), candidates[()]
    keys = find(name, candidates, folder)
    if keys is not None:
        return keys, candidates[keys]

    modules = modules_of(tree)
    if name == "model" and len(modules) == 1:
        return modules[0], candidates[modules[0]]
    message = f"{folder} has no module called {name!r}"
    if modules:
        names = [dotted(keys) or "model" for keys in modules]
        message += (
            f"; it has {abbreviate(names)}. Give one of those as the name in load_state's state, "
            "or else with entry= (--entry on the command line)"
        )
    raise PydistError(message + advice_for_part(folder))
