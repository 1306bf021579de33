"""Stores whatever an optimizer keeps on one rank, exactly as it is there, with no pickle.

`LocalEncoder` turns such a value into one that can be packed. It replaces each tensor, and each
thing that packing would refuse, with a *record*: a dict that says how to make it again. The
elements of tensors go into flat *blocks*. A large tensor is one, and small ones share one.

A file names no code that a load would import or run. A class is found only among those that the
process has, and only if it is a class of tensor or belongs to the optimizer's own package. A
function is found only among the live optimizer's settings.
"""

import inspect
import math
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from pydist.checkpoint.state.entries.stepped import SteppedParam
from pydist.core.errors import PydistError
from pydist.shell.packing import check_depth

_KIND = "pydist.kind"
"""The key that makes a dict a record."""
_LARGE_BYTES = 1 << 20
_MOST_DIMS = 8
_REDUCTIONS = ("sum", "avg", "max", "min", "product")


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container of the same type with each item changed. None for any other value."""
    kind = type(value)
    if kind is defaultdict:
        return defaultdict(value.default_factory, {key: change(value[key]) for key in value})
    if kind in (dict, OrderedDict):
        return kind((key, change(item)) for key, item in value.items())
    if kind is deque:
        return deque(map(change, value), value.maxlen)
    return kind(map(change, value)) if kind in (list, tuple) else None


def _mesh_name(mesh: Any) -> str:
    return f"{mesh.mesh.tolist()} as {mesh.mesh_dim_names}"


def _path_of(code: Any) -> str:
    """The name of a class or a function, as "module:name"."""
    return f"{code.__module__}:{code.__qualname__}"


def _is_code(value: object) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


class KnownTypes:
    """The classes, functions, meshes and placements that one optimizer's records may name.

    Args:
        holders: The optimizers and the wrappers whose state it is.
        params: What they step.

    Attributes:
        device: Where they keep whatever is not on the host.
    """

    def __init__(self, holders: Iterable[object], params: Sequence[SteppedParam]) -> None:
        bases = (base for kind in set(map(type, holders)) for base in kind.__mro__)
        self._packages = {base.__module__.partition(".")[0] for base in bases}
        self._packages -= {"torch", *sys.stdlib_module_names}
        groups = {id(param.group): param.group for param in params}
        settings = [value for group in groups.values() for value in group.values()]
        self._code = {_path_of(value): value for value in settings if _is_code(value)}

        parameters = [param.parameter for param in params]
        devices = (parameter.device for parameter in parameters if not parameter.is_cpu)
        self.device = next(devices, torch.device("cpu"))
        sharded = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
        self._meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in sharded}
        placements = [Replicate(), *map(Partial, _REDUCTIONS), *map(Shard, range(_MOST_DIMS))]
        placements += {placement for tensor in sharded for placement in tensor.placements}
        self._placements = {repr(placement): placement for placement in placements}
        self._meshes_by_name: dict[str, Any] = {}

    def class_named(self, name: str) -> Any:
        """The class that "module:name" stands for. Nothing is imported."""
        module_name, _, path = name.partition(":")
        found: Any = sys.modules.get(module_name)
        for attribute in path.split("."):
            found = getattr(found, "__dict__", {}).get(attribute)
        if isinstance(found, type):
            if issubclass(found, Tensor):
                is_allowed = hasattr(found, "__tensor_unflatten__")
            else:
                is_own = found.__module__.partition(".")[0] in self._packages
                is_allowed = is_own and _is_only_data(found)
            if is_allowed:
                return found
        raise PydistError(
            f"an optimizer's state has a {path}, which only a pickle could make again; "
            "have its state_dict() give plain values"
        )

    def code_named(self, name: str) -> Any:
        if name not in self._code:
            raise PydistError(
                f"an optimizer's state has {name.partition(':')[2]}, which is none of the "
                "optimizer's settings, and which only a pickle could make again"
            )
        return self._code[name]

    def mesh_named(self, name: str) -> Any:
        if not self._meshes_by_name:
            self._meshes_by_name = {_mesh_name(mesh): mesh for mesh in self._meshes.values()}
        if name not in self._meshes_by_name:
            raise PydistError(
                f"an optimizer's state has a DTensor on the mesh {name:.80}, on which none of its "
                "parameters lies"
            )
        return self._meshes_by_name[name]

    def placement_named(self, name: str) -> Any:
        if name not in self._placements:
            raise PydistError(f"an optimizer's state has the placement {name}, which pydist lacks")
        return self._placements[name]


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_only_data(kind: Any) -> bool:
    """Whether the instances of a class are no more than their fields, and do nothing alone."""
    if issubclass(kind, Enum) or _is_named_tuple(kind):
        return True
    is_plain = kind.__new__ is object.__new__ and kind.__reduce_ex__ is object.__reduce_ex__
    special = ("__del__", "__setstate__", "__slots__")
    return is_plain and not any(hasattr(kind, name) for name in special)


class LocalEncoder:
    """Turns values into ones that can be packed, and collects the blocks that go with them."""

    def __init__(self, known: KnownTypes) -> None:
        self._known = known
        self._tensors_by_block: list[list[Tensor]] = []
        self._block_numels: list[int] = []
        self._shared_blocks: dict[tuple[torch.dtype, torch.device], int] = {}

    def blocks(self) -> list[Tensor]:
        """The blocks so far. That of a large tensor is in the tensor's own memory."""
        return [
            tensors[0] if len(tensors) == 1 else torch.cat(tensors)
            for tensors in self._tensors_by_block
        ]

    def are_on_host(self, tensors: Iterable[Tensor]) -> list[bool]:
        """For each tensor, whether it stays on the host wherever the parameters are."""
        is_accelerated = self._known.device.type != "cpu"
        return [tensor.is_cpu and (is_accelerated or not tensor.ndim) for tensor in tensors]

    def encode(self, value: Any, depth: int = 0) -> Any:
        """`value` with records in it."""
        check_depth(depth, "an optimizer's state")
        inner = partial(self.encode, depth=depth + 1)
        container = _map_items(value, inner)
        if container is not None:
            return container
        if isinstance(value, Tensor):
            return self._tensor_record(value.detach(), inner)
        if isinstance(value, torch.Generator):
            return {_KIND: "generator", "type": value.device.type, "state": value.get_state()}
        if isinstance(value, torch.device):
            return {_KIND: "device", "type": value.type}
        if _is_code(value):
            self._known.code_named(_path_of(value))
            return {_KIND: "code", "name": _path_of(value)}
        if isinstance(value, Enum):
            return {_KIND: "member", "class": self._class_of(value), "name": value.name}
        if _is_named_tuple(type(value)):
            return {_KIND: "tuple", "class": self._class_of(value), "fields": inner(list(value))}
        if hasattr(value, "__dict__"):
            return {_KIND: "object", "class": self._class_of(value), "fields": inner(vars(value))}
        return value

    def _class_of(self, instance: object) -> str:
        name = _path_of(type(instance))
        self._known.class_named(name)  # What no load could make is refused now.
        return name

    def _tensor_record(self, tensor: Any, inner: Callable[[Any], Any]) -> dict[str, Any]:
        shape = list(tensor.shape)
        if tensor.is_sparse:
            merged = tensor.coalesce()
            parts = inner([merged.indices(), merged.values()])
            return {_KIND: "sparse", "shape": shape, "parts": parts}
        record: dict[str, Any] = {"shape": shape, "strides": list(tensor.stride())}
        if isinstance(tensor, DTensor):
            record["mesh"] = _mesh_name(tensor.device_mesh)
            record["placements"] = list(map(repr, tensor.placements))
            self._known.mesh_named(record["mesh"])
            for name in record["placements"]:
                self._known.placement_named(name)
            return record | {_KIND: "sharded", "local": inner(tensor._local_tensor)}
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            record["class"] = self._class_of(tensor)
            names, context = tensor.__tensor_flatten__()
            parts = inner({name: getattr(tensor, name) for name in names})
            return record | {_KIND: "subclass", "parts": parts, "context": inner(context)}

        if not tensor.ndim or not tensor.numel():
            (is_on_host,) = self.are_on_host([tensor])
            return {_KIND: "scalar", "value": tensor, "is_on_host": is_on_host}
        # A product with a transposed matrix may round differently, so the order of dims is kept.
        order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
        in_order = tensor.permute(order).contiguous()
        place = self._add_to_block(in_order.view(-1))
        return {_KIND: "tensor", "shape": list(in_order.shape), "order": order, "place": place}

    def _add_to_block(self, flat: Tensor) -> tuple[int, int]:
        """Returns the number of the block, and where the elements begin in it."""
        number = len(self._tensors_by_block)
        if flat.nbytes < _LARGE_BYTES:
            number = self._shared_blocks.setdefault((flat.dtype, flat.device), number)
        if number == len(self._tensors_by_block):
            self._tensors_by_block.append([])
            self._block_numels.append(0)
        start = self._block_numels[number]
        self._tensors_by_block[number].append(flat)
        self._block_numels[number] += len(flat)
        return number, start


class LocalDecoder:
    """The inverse of `LocalEncoder`, given the blocks."""

    def __init__(self, known: KnownTypes, blocks: Sequence[Tensor]) -> None:
        self._known = known
        self._blocks = blocks

    def decode(self, value: Any) -> Any:
        """`value` without records."""
        if type(value) is not dict or _KIND not in value:
            container = _map_items(value, self.decode)
            return value if container is None else container
        known = self._known
        match value[_KIND]:
            case "tensor":
                return self._tensor(value)
            case "scalar":
                return value["value"].to("cpu" if value["is_on_host"] else known.device)
            case "sparse":
                indices, values = self.decode(value["parts"])
                return torch.sparse_coo_tensor(
                    indices, values, value["shape"], check_invariants=True
                )
            case "sharded":
                return self._sharded(value)
            case "subclass":
                unflatten = known.class_named(value["class"]).__tensor_unflatten__
                parts, context = self.decode([value["parts"], value["context"]])
                return unflatten(parts, context, torch.Size(value["shape"]), value["strides"])
            case "generator":
                generator = torch.Generator("cpu" if value["type"] == "cpu" else known.device)
                return generator.set_state(value["state"])
            case "device":
                return torch.device("cpu") if value["type"] == "cpu" else known.device
            case "code":
                return known.code_named(value["name"])
            case "member":
                return known.class_named(value["class"])[value["name"]]
            case "tuple":
                kind = known.class_named(value["class"])
                return tuple.__new__(kind, self.decode(value["fields"]))
            case "object":
                instance = object.__new__(known.class_named(value["class"]))
                vars(instance).update(self.decode(value["fields"]))
                return instance
        raise PydistError(f"an optimizer's state has a {value[_KIND]!r:.40}; update pydist")

    def _tensor(self, record: Mapping[str, Any]) -> Tensor:
        number, start = record["place"]
        block = self._blocks[number]
        flat: Tensor = block.narrow(0, start, math.prod(record["shape"]))
        # Kernels expect a tensor to begin where the allocator would put it.
        if len(flat) < len(block):
            flat = flat.clone()
        order = record["order"]
        return flat.view(record["shape"]).permute([order.index(dim) for dim in range(len(order))])

    def _sharded(self, record: Mapping[str, Any]) -> Tensor:
        return DTensor.from_local(
            self.decode(record["local"]),
            self._known.mesh_named(record["mesh"]),
            list(map(self._known.placement_named, record["placements"])),
            shape=torch.Size(record["shape"]),
            stride=tuple(record["strides"]),
        )
