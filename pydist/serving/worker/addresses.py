"""Keeps every tensor of an engine's model at its address across an update.

A CUDA graph replays kernels on the addresses that it captured. An engine's steps after loading may
bind a name to new memory instead of writing into the old: MLA's absorbed weights, a kernel's
workspace, a padded copy of some scales. Eager code follows the name and is right, while a graph
reads stale values or freed memory, and nothing says so.

So the tensors are noted before an update, which also keeps their memory alive. Afterwards, each
name that has moved has its new values copied to the old address, and is bound to that again. A
tensor is known by its *path* from the model, since the object that holds it may be replaced too.
"""

from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError, abbreviate

_TensorTree: TypeAlias = dict[str, "_TensorTree | None"]
"""The attributes that lead to tensors. A tensor's own entry is None."""
_Place: TypeAlias = tuple[str, dict[str, Any], str]
"""A tensor's dotted path, the table that holds the tensor, and its key there."""

_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a torch module keeps its attributes."""
_MOST_HELPERS = 5
"""How far from a layer a tensor is looked for, as in `quant_method.moe_kernel.experts.scale`."""


class _Noted(NamedTuple):
    """A tensor as it was before an update."""

    tensor: Tensor
    memory: Tensor
    """A view of the tensor, which stays as it was if the tensor is given other memory."""


def _entries(holder: Any) -> dict[str, Any]:
    """A dict itself, or the attributes of any other object."""
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _is_helper(value: object) -> bool:
    """Whether an attribute is an object that may hold tensors, such as a quantisation method."""
    is_code = isinstance(value, type | FunctionType | MethodType | ModuleType)
    return not is_code and not isinstance(value, dict) and hasattr(value, "__dict__")


def _is_dense(value: object) -> bool:
    """Whether a value is a tensor with an address. A wrapper keeps its tensors as attributes."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout == torch.strided
    )


def _tree_of(model: nn.Module, device: torch.device) -> _TensorTree:
    """Where the model keeps tensors on the device."""
    layers = {id(layer) for layer in model.modules()}
    seen = {id(model)}

    # `depth` counts the helpers since the last layer. A layer is entered only from its parent's
    # tables, where `has_layers` is set, and not through a helper's reference to it.
    def walk(holder: Any, depth: int, *, has_layers: bool = False) -> _TensorTree:
        tree: _TensorTree = {}
        for key, value in list(_entries(holder).items()):
            if _is_dense(value):
                if value.device.type == device.type and value.numel():
                    tree[key] = None
                continue
            if id(value) in seen:
                continue
            if key in _TABLES and isinstance(value, dict):
                branch = walk(value, depth, has_layers=id(holder) in layers)
            elif id(value) in layers and has_layers:
                seen.add(id(value))
                branch = walk(value, 0)
            elif id(value) not in layers and depth < _MOST_HELPERS and _is_helper(value):
                seen.add(id(value))
                branch = walk(value, depth + 1)
            else:
                continue
            if branch:
                tree[key] = branch
        return tree

    return walk(model, 0)


def _places(holder: Any, tree: _TensorTree) -> list[_Place]:
    """Each path of the tree that leads to a tensor now."""
    places = []
    waiting: list[tuple[Any, _TensorTree, str]] = [(holder, tree, "")]
    while waiting:
        holder, tree, path = waiting.pop()
        entries = _entries(holder)
        for key, branch in tree.items():
            value = entries.get(key)
            if branch is not None:
                waiting.append((value, branch, f"{path}{key}."))
            elif isinstance(value, Tensor):
                places.append((path + key, entries, key))
    return places


def _write(memory: Tensor, values: Tensor) -> None:
    """`copy_`, for a destination that may be expanded."""
    for dim, stride in enumerate(memory.stride()):
        if stride == 0:
            memory = memory.narrow(dim, 0, 1)
            values = values.narrow(dim, 0, 1)
    shares_storage = values.untyped_storage().data_ptr() == memory.untyped_storage().data_ptr()
    memory.copy_(values.clone() if shares_storage else values)


class Addresses:
    """The addresses of one model's tensors. Call `note` before an update, and `restore` after."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._tree: _TensorTree | None = None
        self._noted: dict[str, _Noted] = {}

    def search(self) -> _TensorTree:
        """Graphs are captured when the engine starts, so one search finds all that they can use."""
        if self._tree is None:
            self._tree = _tree_of(self._model, self._device)
        return self._tree

    def note(self) -> None:
        """Record where each tensor is, and keep that memory alive."""
        # After an update that failed, the addresses that count are still those from before it.
        if self._noted:
            return
        for path, table, key in _places(self._model, self.search()):
            tensor = table[key]
            self._noted[path] = _Noted(tensor, tensor.detach())

    def restore(self, *, has_graphs: bool) -> None:
        """Bring what has moved back. With graphs, refuse what has gone or changed its form."""
        lost = dict(self._noted)
        # Only in this mode may both kinds of tensor be written: ordinary ones, and its own.
        with torch.inference_mode():
            for path, table, key in _places(self._model, self._tree or {}):
                if path in lost and _put_back(table, key, lost[path]):
                    del lost[path]
        if lost and has_graphs:
            names = abbreviate(map(_dotted_name, sorted(lost)))
            raise PydistError(
                f"its steps after loading have dropped or reshaped {names}, so its CUDA "
                "graphs would read stale memory; start it without CUDA graphs"
            )
        self._noted = {}


def _dotted_name(path: str) -> str:
    """A path as a user would write it."""
    return ".".join(key for key in path.split(".") if key not in _TABLES)


def _put_back(table: dict[str, Any], key: str, noted: _Noted) -> bool:
    """Move the values of `table[key]` to its old address. Returns False if they do not fit."""
    current = table[key]
    memory = noted.memory
    if current.shape != memory.shape or current.dtype != memory.dtype:
        return False
    if current.data_ptr() == memory.data_ptr() and current.stride() == memory.stride():
        return True
    _write(memory, current)
    # The old object is kept as well, since a draft model may share it.
    noted.tensor.data = memory
    table[key] = noted.tensor
    return True
