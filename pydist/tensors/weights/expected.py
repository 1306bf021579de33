"""What a layout expects of a rank's tensors, and the check of them on every run.

There may be tens of thousands. A repeated run only reads a few facts of each, in one pass, and
compares them with those of the tensors that were last found right.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.core.errors import PydistError
from pydist.core.geometry.placement import placed_window
from pydist.core.planning.rank_work import End
from pydist.tensors.copying.memory import DTYPES, check_plain
from pydist.tensors.copying.spans import Spans
from pydist.tensors.weights.dtensor import cuts_of

_Facts: TypeAlias = tuple[type[Tensor], torch.Size, torch.dtype, object, int]
_window = lru_cache(maxsize=1024)(placed_window)


def local_tensor(value: Any) -> Any:
    return value._local_tensor if isinstance(value, DTensor) else value


def _facts(tensor: Tensor) -> _Facts:
    nbytes = tensor.untyped_storage().nbytes()
    return (
        type(tensor),
        tensor.shape,
        tensor.dtype,
        tensor.is_contiguous() or tensor.stride(),
        nbytes,
    )


def _addresses(tensors: list[Any], facts: list[_Facts]) -> list[int] | None:
    """None unless each has its facts. Most of the time of a small run is spent here."""
    addresses = []
    for tensor, (kind, shape, dtype, strides, nbytes) in zip(tensors, facts, strict=True):
        if (
            type(tensor) is not kind
            or tensor.dtype is not dtype
            or tensor.shape != shape
            or (tensor.is_contiguous() or tensor.stride()) != strides
            or tensor.untyped_storage().nbytes() != nbytes
            or tensor.is_neg()
        ):
            return None
        addresses.append(tensor.data_ptr())
    return addresses


@dataclass(eq=False)
class Checked:
    """Tensors that were found right, and what has been learnt of them. It keeps none alive."""

    indices: Sequence[int]
    has_dtensors: bool
    complex: list[int]
    """The positions of those that could be conjugate views."""
    facts: list[_Facts]
    offsets: list[int]
    addresses: list[int]
    spans: Spans | None = None
    owned: list[int] | None = None
    """Their ids, when a module's own tensors were found to be these."""

    def again(self, tensors: list[Any]) -> "Checked | None":
        """This one or, if the tensors have only moved, another. Else they need a full check."""
        with suppress(RuntimeError):  # Sparse and nested tensors have no storage, or no shape.
            addresses = _addresses(tensors, self.facts)
            if addresses and any(tensors[at].is_conj() for at in self.complex):
                return None
            if addresses == self.addresses:  # An address lies on one device.
                return self
            is_alike = addresses and list(map(Tensor.storage_offset, tensors)) == self.offsets
            if addresses and is_alike and not any(map(attrgetter("is_meta"), tensors)):
                return replace(self, addresses=addresses, spans=None, owned=None)
        return None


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
            checked = Checked(
                indices,
                any(map(is_not, tensors, values)),
                [at for at, tensor in enumerate(tensors) if tensor.is_complex()],
                list(map(_facts, tensors)),
                list(map(int, map(Tensor.storage_offset, tensors))),
                list(map(Tensor.data_ptr, tensors)),
            )
        self._last = checked
        return tensors, checked

    def named(self, indices: Sequence[int]) -> list[str]:
        return self.names if len(indices) == len(self.names) else [self.names[i] for i in indices]


_known: WeakKeyDictionary[End, Expected] = WeakKeyDictionary()


def expected_of(end: End) -> Expected:
    if end not in _known:
        _known[end] = Expected(end)
    return _known[end]
