"""Nested values as JSON and tensors, with their types. Nothing is pickled."""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.checkpoint.state.entries.objects import kind_of
from pydist.copy.memory import as_bytes, check_plain
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_NESTING

_MOST_INLINE_BYTES = 64
_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (list, tuple, set, frozenset)},
    "Size": torch.Size,
}
_FACTORIES = (bool, int, float, str, bytes, list, tuple, set, dict, OrderedDict, Counter, deque)
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, OrderedDict, Counter)},
    **{f"defaultdict of {kind.__name__}": partial(defaultdict, kind) for kind in _FACTORIES},
    "defaultdict": dict,
}
_EXACT = (list, tuple, set, frozenset, torch.Size, dict, OrderedDict, Counter, defaultdict)


def _of_bytes(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def check_depth(depth: int, path: str) -> None:
    if depth > MAX_NESTING:
        raise PydistError(f"{path:.60}... holds itself, or is nested over {MAX_NESTING} deep")


class Packer:
    """Each value that JSON has no form for becomes a list of its type's name and its contents."""

    def __init__(self, *, has_owner: bool = False) -> None:
        """`has_owner` says that the value is an object's state, and will be loaded into one."""
        self._has_owner = has_owner
        self.blobs: dict[str, Tensor] = {}
        self.sharded: dict[str, Tensor] = {}
        """The DTensors, by their paths. They are left out."""

    def _blob(self, data: Tensor) -> object:
        if len(data) <= _MOST_INLINE_BYTES:
            return base64.b64encode(bytes(data.tolist())).decode()
        self.blobs[str(len(self.blobs))] = data
        return len(self.blobs) - 1

    def _mapping_name(self, value: dict[Any, Any], path: str) -> str:
        factory = getattr(value, "default_factory", None)
        if factory in _FACTORIES:
            return f"defaultdict of {factory.__name__}"
        # An object has the factory again by the time that it is loaded.
        if factory is not None and not self._has_owner:
            raise PydistError(
                f"{path} has a default_factory that only a pickle could hold; save it as a dict, "
                "and make the defaultdict again from the loaded one"
            )
        return type(value).__name__

    def pack(self, value: Any, path: str, depth: int = 0) -> Any:
        check_depth(depth, path)
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        inner = partial(self.pack, depth=depth + 1)
        if kind in _EXACT and isinstance(value, dict):
            items = ([inner(k, path), inner(x, f"{path}.{k}")] for k, x in value.items())
            return [self._mapping_name(value, path), *items]
        if kind in _EXACT or kind is deque:
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            head = ["deque", value.maxlen] if kind is deque else [kind.__name__]
            return [*head, *(inner(x, f"{path}.{at}") for at, x in enumerate(ordered))]
        if isinstance(value, DTensor):
            if self.sharded.setdefault(path, value) is not value:
                raise PydistError(f"two sharded tensors are both called {path}")
            return ["sharded", path]
        if isinstance(value, Tensor):
            own = check_plain(value.detach(), path).cpu().flatten()
            data = as_bytes(own.clone(memory_format=torch.contiguous_format))
            return ["Tensor", dtype_name(value.dtype), list(value.shape), self._blob(data)]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            shape = list(value.shape) if kind is np.ndarray else None
            array = np.asarray(value)  # An empty string has a size only as an array.
            return ["numpy", array.dtype.str, shape, self._blob(_of_bytes(array.tobytes()))]
        if kind is bytes:
            return ["bytes", self._blob(_of_bytes(value))]
        if isinstance(value, Path | torch.dtype):
            return ["Path" if isinstance(value, Path) else "dtype", str(value)]
        if kind_of("", value) != "value":
            raise PydistError(
                f"{path} is a {kind.__name__}; make it an entry of its own in the state"
            )
        raise PydistError(
            f"{path} is a {kind.__name__}, which only a pickle could hold; "
            "give it state_dict and load_state_dict, or save its plain fields"
        )


def unpack(packed: Any, blobs: Mapping[str, Tensor], sharded: Mapping[str, Tensor]) -> Any:
    def blob(place: int | str) -> Tensor:
        return _of_bytes(base64.b64decode(place)) if isinstance(place, str) else blobs[str(place)]

    def inner(item: Any) -> Any:
        return unpack(item, blobs, sharded)

    match packed:
        case ["deque", most, *items]:
            return deque(map(inner, items), most)
        case ["sharded", path] if path not in sharded:
            raise PydistError(
                f"{path} was a DTensor; give a tensor in its place, to be filled, or name its "
                "entry in skip="
            )
        case ["sharded", path]:
            return sharded[path]
        case ["Tensor", dtype, shape, place]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype_name(dtype)), device="cpu")
            as_bytes(tensor).copy_(blob(place).view(tensor.nbytes))
            return tensor
        case ["numpy", dtype, shape, place]:
            array = np.frombuffer(blob(place).numpy().copy(), np.dtype(dtype))
            return array[0] if shape is None else array.reshape(shape)
        case ["bytes", place]:
            return blob(place).numpy().tobytes()
        case ["Path", text]:
            return Path(text)
        case ["dtype", text]:
            return getattr(torch, dtype_name(text))
        case [name, *items] if name in _MAPPINGS:
            return _MAPPINGS[name]({inner(key): inner(item) for key, item in items})
        case [name, *items]:
            return _SEQUENCES[name](map(inner, items))
    return packed


def to_text(value: object, path: str) -> str:
    """For a value with no tensor of more than a few numbers."""
    packed = (packer := Packer()).pack(value, path)
    if packer.blobs or packer.sharded:
        raise PydistError(f"{path} has a tensor that is neither a number nor cut like a parameter")
    return json.dumps(packed)


def from_text(text: str) -> Any:
    return unpack(json.loads(text), {}, {})


def to_file(
    value: object, path: str, *, has_owner: bool = False
) -> tuple[bytes, dict[str, Tensor]]:
    """A safetensors file's bytes, and the DTensors that it leaves out."""
    packer = Packer(has_owner=has_owner)
    text = json.dumps(packer.pack(value, path))
    blobs = packer.blobs | {"json": _of_bytes(text.encode())}
    return safetensors.torch.save(blobs), packer.sharded


def from_file(data: bytes, sharded: Mapping[str, Tensor]) -> Any:
    blobs = safetensors.torch.load(data)
    return unpack(json.loads(blobs["json"].numpy().tobytes()), blobs, sharded)


def tensors_in(value: Any, path: str, depth: int = 0) -> dict[str, Tensor]:
    """A value's tensors, by the paths under which DTensors are saved."""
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
        tensors |= tensors_in(item, f"{path}.{key}", depth + 1)
    return tensors
