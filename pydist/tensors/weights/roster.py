"""What a layout expects of a rank's tensors, and the check of them on every run.

There may be tens of thousands, so each property is read for all of them at once. Only when
something is amiss are they gone through one by one, to say what.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from pydist.core.errors import PydistError
from pydist.core.geometry.placement import placed_window
from pydist.core.planning.rank_work import End
from pydist.tensors.copying.memory import DTYPES, check_plain
from pydist.tensors.weights.dtensor import cuts_of

_window = lru_cache(maxsize=1024)(placed_window)


def local_tensor(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value


class Roster:
    """Its lists are by local tensor. Get one with `roster_of`."""

    def __init__(self, end: End) -> None:
        self._locals = locals_ = end.shard.locals
        self.names = [local.name for local in locals_]
        self.aliases = [(alias, i) for i, local in enumerate(locals_) for alias in local.aliases]
        self.every_name = [name for local in locals_ for name in (local.name, *local.aliases)]
        self.used: list[int] = np.flatnonzero(end.used).tolist()
        self._dtypes = [DTYPES[code] for code in end.shard.dtypes.tolist()]
        self._shapes = [local.shape for local in locals_]
        self._nbytes = end.shard.nbytes
        self._specs: dict[int, tuple[object, object]] = {}
        """The placements that have been found right."""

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

    def _are_fine(self, tensors: list[Any], indices: Sequence[int]) -> bool:
        """True only if `check_one` would pass each."""
        dispatch, count = Tensor.__torch_dispatch__, len(tensors)
        kinds = set(map(type, tensors))
        if not all(issubclass(x, Tensor) and x.__torch_dispatch__ is dispatch for x in kinds):
            return False
        shapes, dtypes, nbytes = self._shapes, self._dtypes, self._nbytes
        if count < len(shapes):
            shapes, dtypes = [shapes[i] for i in indices], [dtypes[i] for i in indices]
            nbytes = nbytes[list(indices)]
        with suppress(RuntimeError):  # Sparse and nested tensors have no storage, or no shape.
            is_alike = (
                list(map(attrgetter("shape"), tensors)) == shapes
                and list(map(attrgetter("dtype"), tensors)) == dtypes
                and all(map(Tensor.is_contiguous, tensors))
                and not any(map(attrgetter("is_meta"), tensors))
                and not any(map(Tensor.is_neg, tensors))
                and not any(map(Tensor.is_conj, tensors))
            )
            if is_alike:
                offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64, count)
                sizes = np.fromiter(map(attrgetter("itemsize"), dtypes), np.int64, count)
                room = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
                return bool((offsets * sizes + nbytes <= np.fromiter(room, np.int64, count)).all())
        return False

    def check(self, values: list[Any], indices: Sequence[int], side: str) -> list[Tensor]:
        """The plain tensors of those locals, which are in ascending order."""
        if any(issubclass(kind, DTensor) for kind in set(map(type, values))):
            pairs = zip(values, indices, strict=True)
            values = [self._placed(value, i, side, self.names[i]) for value, i in pairs]
        if self._are_fine(values, indices):
            return values
        pairs = zip(values, indices, strict=True)
        return [self.check_one(value, i, side, self.names[i]) for value, i in pairs]


_rosters: WeakKeyDictionary[End, Roster] = WeakKeyDictionary()


def roster_of(end: End) -> Roster:
    if end not in _rosters:
        _rosters[end] = Roster(end)
    return _rosters[end]
