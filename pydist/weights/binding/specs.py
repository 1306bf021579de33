"""What a layout expects of a rank's tensors, and the check of them on every run.

There may be tens of thousands. A repeated run only compares them with the tensors that were last
found right: by their addresses, by the sizes of their storages, and by the guards with which
torch.compile does the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from operator import is_not
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.distributed.tensor import DTensor

from pydist.copy.memory import DTYPES, check_plain
from pydist.copy.spans import Spans
from pydist.core.errors import PydistError
from pydist.core.geometry.placement import placed_window
from pydist.core.planning.rank_work import End
from pydist.integrations.torch.dtensor import cuts_of

_ENTRIES = dict[str, Any]
"""Its methods read an OrderedDict too, and look no key up."""
_BATCH_SIZE = 256
"""A batch stays in the processor's cache from one comparison to the next, which halves the time."""
_window = lru_cache(maxsize=1024)(placed_window)


def local_tensor(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [int(tensor.storage_offset()) for tensor in tensors]


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(len, map(Tensor.untyped_storage, tensors)))


class _Batch(NamedTuple):
    """What was found of some consecutive tensors."""

    guards: TensorGuards
    """Of types, dtypes, devices, shapes and strides, and of whatever changes dispatch."""
    storage_sizes: list[int]
    """In bytes. A storage that is freed and made again, smaller, often has the same address."""
    offsets: list[int]
    addresses: list[int]


def _in_batches(tensors: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (tensors[at : at + _BATCH_SIZE] for at in range(0, len(tensors), _BATCH_SIZE))


def _batch_of(tensors: Sequence[Tensor]) -> _Batch:
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return _Batch(guards, _storage_sizes(tensors), _offsets(tensors), _addresses(tensors))


@dataclass(eq=False)
class Checked:
    """Tensors that were found right, and what has been learnt of them. It keeps none alive."""

    indices: Sequence[int]
    has_dtensors: bool
    batches: list[_Batch]
    spans: Spans | None = None
    owned: list[int] | None = None
    """Their ids, when a module's own tensors were found to be these."""

    def again(self, values: list[Any]) -> "Checked | None":
        """This one or, if the tensors have only moved, another. Else they need a full check."""
        batches, has_moved = [], False
        for batch, tensors in zip(self.batches, _in_batches(values), strict=True):
            try:
                is_alike = batch.guards.check(*tensors)
            except TypeError:  # One of them is no tensor.
                return None
            if not is_alike or _storage_sizes(tensors) != batch.storage_sizes:
                return None
            addresses = _addresses(tensors)
            if addresses != batch.addresses:
                if _offsets(tensors) != batch.offsets:
                    return None
                has_moved = True
                batch = batch._replace(addresses=addresses)
            batches.append(batch)
        return replace(self, batches=batches, spans=None, owned=None) if has_moved else self


class Expected:
    """Its lists are by local tensor. Get one with `expected_of`."""

    def __init__(self, end: End) -> None:
        self._locals = locals_ = end.shard.locals
        self.names = [local.name for local in locals_]
        self.aliases = [(alias, i) for i, local in enumerate(locals_) for alias in local.aliases]
        self.every_name = [*self.names, *(alias for alias, _ in self.aliases)]
        self.in_order = tuple(name for local in locals_ for name in (local.name, *local.aliases))
        self.knows = frozenset(self.every_name).__contains__
        self.used: list[int] = np.flatnonzero(end.used).tolist()
        self._dtypes = [DTYPES[code] for code in end.shard.dtypes.tolist()]
        self._shapes = [local.shape for local in locals_]
        self._last: Checked | None = None
        self._keys: list[str] | None = None
        self._specs: dict[int, tuple[object, object]] = {}
        """The placements that have been found right."""

    def values_in(self, entries: dict[str, Any]) -> list[Any]:
        """For `every_name`, or None. Keys that come as they did last time are not looked up."""
        if (keys := list(_ENTRIES.keys(entries))) != self._keys:
            places = {key: place for place, key in enumerate(keys)}
            self._places = [places.get(name, len(keys)) for name in self.every_name]
            self._is_in_order = self._places == list(range(len(keys)))
        self._keys, values = keys, list(_ENTRIES.values(entries))
        return values if self._is_in_order else list(map([*values, None].__getitem__, self._places))

    def _check_placements(self, value: DTensor, index: int, label: str) -> None:
        local, placed = self._locals[index], cuts_of(label, value)
        window = placed and _window(placed[1], placed[0], value.shape)
        if local.window not in (None, window) and 0 not in local.shape:
            raise PydistError(
                f"{label} is a DTensor whose placements {value.placements} give this rank "
                f"{window}, but the layout says {local.window}; read the layout with layout_of"
            )
        self._specs[index] = value._spec, value.placements

    def _placed(self, value: Any, index: int, side: str, name: str) -> Any:
        if not isinstance(value, DTensor):
            return value
        spec, placements = self._specs.get(index, (None, None))
        if value._spec is not spec or value._spec.placements is not placements:
            self._check_placements(value, index, f"the {side}'s {name}")
        return value._local_tensor

    def check_one(self, value: object, index: int, side: str, name: str) -> Tensor:
        label, shape, dtype = f"the {side}'s {name}", self._shapes[index], self._dtypes[index]
        tensor = check_plain(self._placed(value, index, side, name), label)
        if tensor.shape != shape and (tensor.numel() or 0 not in shape):
            raise PydistError(
                f"{label} has shape {tuple(tensor.shape)}, but the layout says {shape}"
            )
        if tensor.dtype != dtype:
            raise PydistError(
                f"{label} has dtype {tensor.dtype}, but the layout says {dtype}; "
                "to cast, give the layout dtype= or dtypes="
            )
        return tensor

    def check(
        self, values: list[Any], indices: Sequence[int], side: str
    ) -> tuple[list[Tensor], Checked]:
        """The plain tensors of those locals, which are in ascending order.

        The checked is the same object for as long as they stay as they are, and where they are.
        """
        names, last = self.named(indices), self._last
        last = last if last and last.indices == indices else None
        tensors = values
        if last and last.has_dtensors:
            tensors = list(map(self._placed, values, indices, repeat(side), names))
        if not (checked := last and last.again(tensors)):
            tensors = list(map(self.check_one, values, indices, repeat(side), names))
            has_dtensors = any(map(is_not, tensors, values))
            checked = Checked(indices, has_dtensors, list(map(_batch_of, _in_batches(tensors))))
        self._last = checked
        return tensors, checked

    def named(self, indices: Sequence[int]) -> list[str]:
        return self.names if len(indices) == len(self.names) else [self.names[i] for i in indices]


_known: WeakKeyDictionary[End, Expected] = WeakKeyDictionary()


def expected_of(end: End) -> Expected:
    if end not in _known:
        _known[end] = Expected(end)
    return _known[end]
