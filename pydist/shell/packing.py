"""Packs nested Python values as JSON and tensors, with their types. Nothing is pickled.

JSON's own scalars stand for themselves. Any other value becomes a list that begins with the name
of its type, such as `["tuple", 0.9, 0.999]`. The bytes of a tensor or an array are a *blob*: a
short one is base64 in the JSON, and a long one is a numbered tensor beside it. A DTensor is left
out, and only its *path* in the value is recorded, such as "ema.weights.0".

A training state stores its plain values so, and docs/training-state.md defines the format.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.copy.memory import as_bytes, check_plain
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_NESTING
from pydist.core.values import as_int

_MOST_INLINE_BYTES = 64
_PLAIN_NUMPY_KINDS = "biufcSU"
"""Booleans, numbers and strings. Arrays of any other kind may hold objects."""
_CONTAINERS = (list, tuple, set, frozenset, torch.Size, dict, OrderedDict, Counter, defaultdict)
"""Only these very types are packed. A subclass would come back as something else."""
_FACTORIES = (bool, int, float, str, bytes, list, tuple, set, dict, OrderedDict, Counter, deque)
"""The `default_factory`s that a `defaultdict` can be stored with."""

_SEQUENCE_MAKERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPING_MAKERS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": dict,  # Its factory was not stored.
    **{f"defaultdict of {kind.__name__}": partial(defaultdict, kind) for kind in _FACTORIES},
}

_STATE_METHODS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),  # torch's and numpy's generators
    ("getstate", "setstate"),  # Python's generators
    ("get_rng_state", "set_rng_state"),  # the modules torch and torch.cuda
    ("get_states", "set_states"),  # Megatron's tracker of generators
)


class StateAccessors(NamedTuple):
    """The getter and the setter of an object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def state_accessors(value: Any) -> StateAccessors | None:
    """How to get and set the state of a stateful object or a generator. None for other values.

    Such an object cannot be packed, but its state can.
    """
    if isinstance(value, np.random.Generator):
        bit_generator = value.bit_generator
        return StateAccessors(lambda: bit_generator.state, partial(setattr, bit_generator, "state"))
    for getter, setter in _STATE_METHODS:
        if callable(getattr(value, getter, None)) and callable(getattr(value, setter, None)):
            return StateAccessors(getattr(value, getter), getattr(value, setter))
    return None


def _byte_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def check_depth(depth: int, path: str) -> None:
    """Stop a walk through a value before it overflows the stack."""
    if depth > MAX_NESTING:
        raise PydistError(f"{path:.60}... holds itself, or is nested over {MAX_NESTING} deep")


class Packer:
    """Turns a value into what `json.dumps` takes, and keeps the tensors that go beside that.

    Args:
        has_owner: Whether the value is an object's state, and will be loaded into such an object.

    Attributes:
        blobs: The long blobs, by their numbers as text.
        sharded: The DTensors that were left out, by their paths.
    """

    def __init__(self, *, has_owner: bool = False) -> None:
        self._has_owner = has_owner
        self.blobs: dict[str, Tensor] = {}
        self.sharded: dict[str, Tensor] = {}

    def pack(self, value: Any, path: str, depth: int = 0) -> Any:
        """The packed form of a value, which lies at `path` and `depth` in the whole."""
        check_depth(depth, path)
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _CONTAINERS and isinstance(value, dict):
            return self._pack_mapping(value, path, depth)
        if kind in _CONTAINERS or kind is deque:
            return self._pack_sequence(value, path, depth)

        if isinstance(value, DTensor):
            if self.sharded.setdefault(path, value) is not value:
                raise PydistError(f"two sharded tensors are both called {path}")
            return ["sharded", path]
        if isinstance(value, Tensor):
            flat = check_plain(value.detach(), path).cpu().flatten()
            data = as_bytes(flat.clone(memory_format=torch.contiguous_format))
            return ["Tensor", dtype_name(value.dtype), list(value.shape), self._add_blob(data)]
        is_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in _PLAIN_NUMPY_KINDS:
            shape = list(value.shape) if kind is np.ndarray else None
            array = np.asarray(value)  # An empty string has a size only as an array.
            return ["numpy", array.dtype.str, shape, self._add_blob(_byte_tensor(array.tobytes()))]
        if kind is bytes:
            return ["bytes", self._add_blob(_byte_tensor(value))]
        if isinstance(value, Path):
            return ["Path", str(value)]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]

        if state_accessors(value) is not None:
            raise PydistError(
                f"{path} is a {kind.__name__}; make it an entry of its own in the state"
            )
        raise PydistError(
            f"{path} is a {kind.__name__}, which only a pickle could hold; "
            "give it state_dict and load_state_dict, or save its plain fields"
        )

    def _pack_mapping(self, mapping: dict[Any, Any], path: str, depth: int) -> list[Any]:
        packed: list[Any] = [self._mapping_type(mapping, path)]
        for key, item in mapping.items():
            packed_key = self.pack(key, path, depth + 1)
            packed_item = self.pack(item, f"{path}.{key}", depth + 1)
            packed.append([packed_key, packed_item])
        return packed

    def _mapping_type(self, mapping: dict[Any, Any], path: str) -> str:
        """The mapping's key in `_MAPPING_MAKERS`."""
        factory = getattr(mapping, "default_factory", None)
        if factory in _FACTORIES:
            return f"defaultdict of {factory.__name__}"
        # An object has the factory again by the time that it is loaded.
        if factory is not None and not self._has_owner:
            raise PydistError(
                f"{path} has a default_factory that only a pickle could hold; save it as a dict, "
                "and make the defaultdict again from the loaded one"
            )
        return type(mapping).__name__

    def _pack_sequence(self, items: Any, path: str, depth: int) -> list[Any]:
        packed: list[Any] = [type(items).__name__]
        if isinstance(items, deque):
            packed.append(items.maxlen)
        if isinstance(items, set | frozenset):
            items = sorted(items, key=repr)  # Equal sets then give equal files on all ranks.
        for index, item in enumerate(items):
            packed.append(self.pack(item, f"{path}.{index}", depth + 1))
        return packed

    def _add_blob(self, data: Tensor) -> int | str:
        """Returns what stands for the bytes in the JSON: their base64, or their blob's number."""
        if len(data) <= _MOST_INLINE_BYTES:
            return base64.b64encode(bytes(data.tolist())).decode()
        number = len(self.blobs)
        self.blobs[str(number)] = data
        return number


def unpack(packed: Any, blobs: Mapping[str, Tensor], sharded: Mapping[str, Tensor]) -> Any:
    """The inverse of `Packer.pack`. `sharded` has the tensors that stand in for its DTensors."""

    def blob(reference: int | str) -> Tensor:
        if isinstance(reference, str):
            return _byte_tensor(base64.b64decode(reference))
        return blobs[str(reference)]

    def unpack_item(item: Any) -> Any:
        return unpack(item, blobs, sharded)

    match packed:
        case ["deque", maxlen, *items]:
            return deque(map(unpack_item, items), maxlen)
        case ["sharded", path] if path not in sharded:
            raise PydistError(
                f"{path} was a DTensor; give a tensor in its place, to be filled, or name its "
                "entry in skip="
            )
        case ["sharded", path]:
            return sharded[path]
        case ["Tensor", dtype, shape, reference]:
            data = blob(reference)
            shape = [as_int(size, "a tensor's size", least=0) for size in shape]
            torch_dtype = getattr(torch, dtype_name(dtype))
            if math.prod(shape) * torch_dtype.itemsize != data.nbytes:
                raise PydistError(f"a tensor's {data.nbytes} bytes do not fit its shape and dtype")
            tensor = torch.empty(shape, dtype=torch_dtype, device="cpu")
            as_bytes(tensor).copy_(data.view(tensor.nbytes))
            return tensor
        case ["numpy", dtype, shape, reference]:
            array = np.frombuffer(blob(reference).numpy().copy(), np.dtype(dtype))
            return array[0] if shape is None else array.reshape(shape)
        case ["bytes", reference]:
            return blob(reference).numpy().tobytes()
        case ["Path", text]:
            return Path(text)
        case ["dtype", text]:
            return getattr(torch, dtype_name(text))
        case [type_name, *items] if type_name in _MAPPING_MAKERS:
            mapping = {unpack_item(key): unpack_item(item) for key, item in items}
            return _MAPPING_MAKERS[type_name](mapping)
        case [type_name, *items]:
            return _SEQUENCE_MAKERS[type_name](map(unpack_item, items))
    return packed


def pack_text(value: object, path: str) -> str:
    """Pack a value as JSON alone. It must have no tensor of more than a few numbers."""
    packer = Packer()
    packed = packer.pack(value, path)
    if packer.blobs or packer.sharded:
        raise PydistError(f"{path} has a tensor that is neither a number nor cut like a parameter")
    return json.dumps(packed)


def unpack_text(text: str) -> Any:
    """The inverse of `pack_text`."""
    return unpack(json.loads(text), {}, {})


class PackedFile(NamedTuple):
    """A packed value as a safetensors file."""

    data: bytes
    sharded: dict[str, Tensor]
    """The DTensors that the file leaves out, by their paths."""


def pack_file(value: object, path: str, *, has_owner: bool = False) -> PackedFile:
    """Pack a value as a safetensors file of its blobs and its JSON. See `Packer` for the option."""
    packer = Packer(has_owner=has_owner)
    text = json.dumps(packer.pack(value, path))
    tensors = packer.blobs | {"json": _byte_tensor(text.encode())}
    return PackedFile(safetensors.torch.save(tensors), packer.sharded)


def unpack_file(data: bytes, sharded: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack_file`. `sharded` has the tensors that stand in for its DTensors."""
    tensors = safetensors.torch.load(data)
    packed = json.loads(tensors["json"].numpy().tobytes())
    return unpack(packed, tensors, sharded)


def packed_bytes(value: object, path: str) -> bytes:
    """The bytes of a value's file, by which values that may hold tensors are compared."""
    return pack_file(value, path).data


def tensors_by_path(value: Any, path: str, depth: int = 0) -> dict[str, Tensor]:
    """The tensors in a value, by the same paths under which `Packer` records DTensors."""
    check_depth(depth, path)
    if isinstance(value, Tensor):
        return {path: value}

    items: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple | deque):
        items = enumerate(value)
    tensors: dict[str, Tensor] = {}
    for key, item in items:
        tensors |= tensors_by_path(item, f"{path}.{key}", depth + 1)
    return tensors
