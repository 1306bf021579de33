"""Nested values as JSON and tensors, with their types. Nothing is pickled."""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.limits import MAX_NESTING
from pydist.tensors.copying.memory import as_bytes, check_plain
from pydist.tensors.training.objects import kind_of
from pydist.tensors.warning import warn

_MOST_INLINE_BYTES = 64
_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (list, tuple, set, frozenset)},
    "Size": torch.Size,
}
_FACTORIES = (bool, int, float, str, list, set, dict, Counter, deque)
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (dict, OrderedDict, Counter)},
    **{f"defaultdict of {kind.__name__}": partial(defaultdict, kind) for kind in _FACTORIES},
    "defaultdict": dict,
}
_EXACT = (list, tuple, set, frozenset, torch.Size, dict, OrderedDict, Counter, defaultdict)


def _of_bytes(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _check_depth(depth: int, path: str) -> None:
    if depth > MAX_NESTING:
        raise PydistError(f"{path:.60}... holds itself, or is nested over {MAX_NESTING} deep")


def _mapping_name(value: dict[Any, Any], path: str) -> str:
    if (factory := getattr(value, "default_factory", None)) in _FACTORIES:
        return f"defaultdict of {factory.__name__}"
    if factory is not None:
        warn(f"{path} will be loaded as a dict, since only a pickle could hold its default_factory")
    return type(value).__name__


class Packer:
    """Each value that JSON has no form for becomes a list of its type's name and its contents."""

    def __init__(self) -> None:
        self.blobs: dict[str, Tensor] = {}
        self.sharded: dict[str, Tensor] = {}
        """The DTensors, by their paths. They are left out."""

    def _blob(self, data: Tensor) -> object:
        if len(data) <= _MOST_INLINE_BYTES:
            return base64.b64encode(bytes(data.tolist())).decode()
        self.blobs[str(len(self.blobs))] = data
        return len(self.blobs) - 1

    def pack(self, value: Any, path: str, depth: int = 0) -> Any:
        _check_depth(depth, path)
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        inner = partial(self.pack, depth=depth + 1)
        if kind in _EXACT and isinstance(value, dict):
            items = ([inner(k, path), inner(x, f"{path}.{k}")] for k, x in value.items())
            return [_mapping_name(value, path), *items]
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
            raise PydistError(f"{path} was a DTensor; give one in its place, to be filled")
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


def to_file(value: object, path: str) -> tuple[bytes, dict[str, Tensor]]:
    """A safetensors file's bytes, and the DTensors that it leaves out."""
    text = json.dumps((packer := Packer()).pack(value, path))
    return safetensors.torch.save(packer.blobs | {"json": _of_bytes(text.encode())}), packer.sharded


def from_file(data: bytes, sharded: Mapping[str, Tensor]) -> Any:
    blobs = safetensors.torch.load(data)
    return unpack(json.loads(blobs["json"].numpy().tobytes()), blobs, sharded)


def sharded_in(value: Any, path: str, depth: int = 0) -> dict[str, Tensor]:
    """Its DTensors, by the paths that they are saved under."""
    _check_depth(depth, path)
    if isinstance(value, DTensor):
        return {path: value}
    items = value.items() if isinstance(value, dict) else ()
    found = enumerate(value) if isinstance(value, list | tuple | deque) else items
    parts = (sharded_in(item, f"{path}.{key}", depth + 1) for key, item in found)
    return {at: x for part in parts for at, x in part.items()}
