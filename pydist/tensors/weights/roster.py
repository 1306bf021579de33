"""What a layout expects of a rank's tensors, and the check of them on every run.

There may be tens of thousands, so each property is read once, for all of them together. Only when
something is amiss are they gone through one by one, to say what.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress, repeat
from operator import attrgetter, eq, not_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.placement import placed_window
from pydist.core.planning.rank_work import End
from pydist.tensors.copying.memory import DTYPES, check_plain, has_storage, spans_of
from pydist.tensors.copying.spans import Spans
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
        self.every_name = [*self.names, *(alias for alias, _ in self.aliases)]
        self.in_order = tuple(name for local in locals_ for name in (local.name, *local.aliases))
        self.used: list[int] = np.flatnonzero(end.used).tolist()
        self._dtypes = [DTYPES[code] for code in end.shard.dtypes.tolist()]
        self._shapes = [local.shape for local in locals_]
        self._nbytes, self._itemsizes = end.shard.nbytes, ITEMSIZES[end.shard.dtypes]
        self._has_complex = any(dtype.is_complex for dtype in set(self._dtypes))
        self._last: tuple[object, Spans | None] = None, None
        """A sighting and its spans. They change together, since threads may share a roster."""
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

    def _sight(self, tensors: list[Any], kinds: set[type], indices: Sequence[int]) -> object:
        """Where they are, but only if `check_one` would pass each."""
        dispatch, count = Tensor.__torch_dispatch__, len(tensors)
        if not all(issubclass(x, Tensor) and x.__torch_dispatch__ is dispatch for x in kinds):
            return None
        shapes, dtypes, nbytes, sizes = self._shapes, self._dtypes, self._nbytes, self._itemsizes
        if count < len(shapes):
            shapes, dtypes = [shapes[i] for i in indices], [dtypes[i] for i in indices]
            nbytes, sizes = nbytes[list(indices)], sizes[list(indices)]
        with suppress(RuntimeError):  # Sparse and nested tensors have no storage, or no shape.
            odd = list(compress(range(count), map(not_, map(Tensor.is_contiguous, tensors))))
            offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64, count)
            room = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
            addresses = list(map(Tensor.data_ptr, tensors))
            sighting = indices, addresses, {index: tensors[index].stride() for index in odd}
            is_fine = (
                all(map(eq, map(attrgetter("shape"), tensors), shapes))
                and list(map(attrgetter("dtype"), tensors)) == dtypes
                and (offsets * sizes + nbytes <= np.fromiter(room, np.int64, count)).all()
                and all(has_storage(tensors[index]) for index in odd)
                and not any(map(Tensor.is_neg, tensors))
                and not (self._has_complex and any(map(Tensor.is_conj, tensors)))
            )
            if is_fine and sighting == (last := self._last[0]):
                return last  # An address lies on one device, and none lies on meta.
            if is_fine and not any(map(attrgetter("is_meta"), tensors)):
                return sighting
        return None

    def check(
        self, values: list[Any], indices: Sequence[int], side: str
    ) -> tuple[list[Tensor], object]:
        """The plain tensors of those locals, which are in ascending order, and a key to `spans`."""
        kinds = set(map(type, values))
        if any(issubclass(kind, DTensor) for kind in kinds):
            values = list(map(self._placed, values, indices, repeat(side), self.named(indices)))
            kinds = set(map(type, values))
        if sighting := self._sight(values, kinds, indices):
            return values, sighting
        return list(map(self.check_one, values, indices, repeat(side), self.named(indices))), None

    def named(self, indices: Sequence[int]) -> list[str]:
        return self.names if len(indices) == len(self.names) else [self.names[i] for i in indices]

    def spans(self, buffers: list[Tensor], sighting: object) -> Spans:
        """The same object for as long as the tensors stay put."""
        last, spans = self._last
        if not (sighting and spans and sighting is last):
            self._last = sighting, (spans := spans_of(buffers))
        return spans


_rosters: WeakKeyDictionary[End, Roster] = WeakKeyDictionary()


def roster_of(end: End) -> Roster:
    if end not in _rosters:
        _rosters[end] = Roster(end)
    return _rosters[end]
