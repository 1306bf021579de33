"""Tells which nodes of a saved tree are entries of a state, and what is in them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from pydist.checkpoint.readers.archives import UnreadableValueError
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.trees import (
    EXTRA_STATE,
    LazyValue,
    TreePath,
    Unreadable,
    children_of,
    is_optimizer,
    tensors_in,
)
from pydist.core.errors import PydistError

_LARGEST_SCALAR_BYTES = 1 << 20
"""A larger entry that nobody asks for is taken for an object, and is not read at all."""


def _is_wrapper(node: object) -> bool:
    """Whether a node only groups entries, which shows in a module or an optimizer under it."""
    if is_optimizer(node):
        return False
    children = [
        item for key, item in children_of(node).items() if not str(key).endswith(EXTRA_STATE)
    ]
    return any(is_optimizer(child) or tensors_in(child) or _is_wrapper(child) for child in children)


def entries_in(tree: object, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """A tree's outermost nodes that are not wrappers, each with its path."""
    for key, node in children_of(tree).items():
        if _is_wrapper(node):
            yield from entries_in(node, (*path, key))
        else:
            yield (*path, key), node


def is_within(keys: TreePath, scope: TreePath) -> bool:
    return keys[: len(scope)] == scope


def with_stand_ins(
    node: Any, path: str, live: Mapping[str, Tensor], replaced: dict[str, ChunkedTensor]
) -> Any:
    """A node with the `live` tensors in the places of the saved ones, which go into `replaced`."""
    if isinstance(node, ChunkedTensor) and path in live:
        replaced[path] = node
        return live[path]
    if live and isinstance(node, dict):
        return {key: with_stand_ins(node[key], f"{path}.{key}", live, replaced) for key in node}
    if live and isinstance(node, list):
        items = enumerate(node)
        return [with_stand_ins(item, f"{path}.{index}", live, replaced) for index, item in items]
    return node


def is_scalar(node: object) -> bool:
    """Whether an entry is surely a plain value: a number, a text or a tensor with no dims."""
    if isinstance(node, ChunkedTensor):
        return not node.shape
    if isinstance(node, Unreadable):
        return False
    if isinstance(node, LazyValue):
        if node.nbytes > _LARGEST_SCALAR_BYTES:
            return False
        try:
            node = node.read()
        except UnreadableValueError:
            return False
        except PydistError:
            return True  # It is damaged. Unless it is skipped, it is read again, and that raises.
    return isinstance(node, int | float | str)
