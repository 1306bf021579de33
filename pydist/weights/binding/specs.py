"""What a layout expects of a rank's tensors, and the check of them on every run.

There may be tens of thousands of tensors, so all of this is hot. Only the first run checks them one
by one. A repeated run compares them with the tensors that were last found right: by their
addresses, by the sizes of their storages, and by the guards with which torch.compile does the same.
A torch that lacks those guards gets the full check on every run.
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
from torch.distributed.tensor import DTensor

from pydist.copy.memory import DTYPES, Spans, check_plain
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import placed_window
from pydist.core.planning.rank_work import LocalShard
from pydist.integrations.torch.compat import TensorGuards
from pydist.integrations.torch.dtensor import placements_of
from pydist.integrations.torch.shard_views import flat_place
from pydist.integrations.torch.wrapped import inner_weight

_PLAIN_DICT = dict[str, Any]
"""dict's own methods also read an OrderedDict, and unlike that class's they look no key up."""
_BATCH_SIZE = 256
"""A batch stays in the processor's cache from one comparison to the next, which halves the time."""

_cached_window = lru_cache(maxsize=1024)(placed_window)


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [int(tensor.storage_offset()) for tensor in tensors]


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(len, map(Tensor.untyped_storage, tensors)))


def _in_batches(tensors: Sequence[Any]) -> Iterator[Sequence[Any]]:
    starts = range(0, len(tensors), _BATCH_SIZE)
    return (tensors[start : start + _BATCH_SIZE] for start in starts)


class _GuardedBatch(NamedTuple):
    """What some consecutive tensors were like when they were found right."""

    guards: Any
    """torch's check of types, dtypes, devices, shapes, strides, and whatever changes dispatch."""
    storage_sizes: list[int]
    """In bytes. A storage that is freed and made again, smaller, often has the same address."""
    offsets: list[int]
    addresses: list[int]


def _guarded_batches(tensors: Sequence[Tensor]) -> list[_GuardedBatch] | None:
    """A record of the tensors as they are now, or None if this torch has no guards for it."""
    if TensorGuards is None:
        return None
    batches = []
    for batch in _in_batches(tensors):
        try:
            guards = TensorGuards(*batch, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except TypeError:  # This torch's guards take other arguments.
            return None
        sizes = _storage_sizes(batch)
        batches.append(_GuardedBatch(guards, sizes, _offsets(batch), _addresses(batch)))
    return batches


@dataclass(eq=False)
class CheckedTensors:
    """What is known of some tensors that were found right. The record keeps none alive."""

    indices: Sequence[int]
    """Which of the layout's local tensors they are."""
    has_dtensors: bool
    batches: list[_GuardedBatch] | None
    spans: Spans | None = None
    """The ranges of memory that they cover, once a run has worked those out."""
    owned_ids: list[int] | None = None
    """The ids of the tensors, once they were found to be a module's own and not copies."""

    def revalidate(self, values: list[Any]) -> "CheckedTensors | None":
        """The record for `values`, if they are like the recorded tensors.

        That is this record if nothing has changed, and a new one if they have only moved. None
        means that they need a full check.
        """
        if self.batches is None:
            return None
        batches = []
        has_moved = False
        for batch, tensors in zip(self.batches, _in_batches(values), strict=True):
            try:
                is_alike = batch.guards.check(*tensors)
            except TypeError:  # One of the values is no tensor.
                return None
            if not is_alike or _storage_sizes(tensors) != batch.storage_sizes:
                return None
            addresses = _addresses(tensors)
            if addresses != batch.addresses:
                # At another offset, a tensor might reach past the end of its storage.
                if _offsets(tensors) != batch.offsets:
                    return None
                has_moved = True
                batch = batch._replace(addresses=addresses)
            batches.append(batch)
        if has_moved:
            return replace(self, batches=batches, spans=None, owned_ids=None)
        return self


class _KeyOrder(NamedTuple):
    """Where a layout's names are among the keys of some entries."""

    keys: list[str]
    positions: list[int]
    """That of each name. An absent name is one past the end."""
    is_in_order: bool
    """Whether the keys are exactly the names."""


class TensorSpecs:
    """The names, shapes, dtypes and placements that a layout expects of one rank's tensors.

    Get one with `specs_of`, so that it remembers the previous run. An *index* is the position of a
    local tensor in the rank's shard.

    Attributes:
        names: The name of each local tensor.
        aliases: Each further name of a tied tensor, with that tensor's index.
        every_name: `names`, and then the aliases.
        names_in_order: The same names, with each tensor's aliases right after it.
        knows: Says whether a name is among those.
        used: The indices of the local tensors that the plan reads or writes.
    """

    def __init__(self, local_shard: LocalShard) -> None:
        self._locals = local_shard.shard.locals
        self.names = [local.name for local in self._locals]
        self.aliases = [
            (alias, index) for index, local in enumerate(self._locals) for alias in local.aliases
        ]
        self.every_name = [*self.names, *(alias for alias, _ in self.aliases)]
        self.names_in_order = tuple(
            name for local in self._locals for name in (local.name, *local.aliases)
        )
        self.knows = frozenset(self.every_name).__contains__
        self.used: list[int] = np.flatnonzero(local_shard.used).tolist()
        self._dtypes = [DTYPES[code] for code in local_shard.shard.dtypes.tolist()]
        self._shapes = [local.shape for local in self._locals]

        # What the previous run found.
        self._last_checked: CheckedTensors | None = None
        self._last_order: _KeyOrder | None = None
        self._checked_placements: dict[int, tuple[object, object]] = {}
        """By index, the DTensor spec and the placements that were last found right."""

    def names_at(self, indices: Sequence[int]) -> list[str]:
        """The names of some local tensors, whose indices are in ascending order."""
        if len(indices) == len(self.names):
            return self.names
        return [self.names[index] for index in indices]

    def values_in(self, entries: dict[str, Any]) -> list[Any]:
        """The entry for each of `every_name`, or None where there is none.

        Keys that come in the same order as last time are not looked up again.
        """
        keys = list(_PLAIN_DICT.keys(entries))
        order = self._last_order  # Read it once: a background save may replace it.
        if order is None or keys != order.keys:
            position_of = {key: position for position, key in enumerate(keys)}
            positions = [position_of.get(name, len(keys)) for name in self.every_name]
            order = _KeyOrder(keys, positions, positions == list(range(len(keys))))
        # Keep even equal keys: the very same strings, if they come again, compare faster.
        self._last_order = _KeyOrder(keys, order.positions, order.is_in_order)

        values = list(_PLAIN_DICT.values(entries))
        if order.is_in_order:
            return values
        values.append(None)  # This is what an absent name finds.
        return list(map(values.__getitem__, order.positions))

    def check(
        self, values: list[Any], indices: Sequence[int], side: str
    ) -> tuple[list[Tensor], CheckedTensors]:
        """Check the values given for some local tensors, whose indices are in ascending order.

        Returns their plain tensors, and a record of those. The record is the same object for as
        long as the tensors stay as they are, and where they are.
        """
        names = self.names_at(indices)
        last = self._last_checked
        checked = None
        tensors = values
        if last is not None and last.indices == indices:
            if last.has_dtensors:
                tensors = list(map(self._local_tensor, values, indices, repeat(side), names))
            checked = last.revalidate(tensors)
        if checked is None:
            tensors = list(map(self.check_one, values, indices, repeat(side), names))
            has_dtensors = any(map(is_not, tensors, values))
            checked = CheckedTensors(indices, has_dtensors, _guarded_batches(tensors))
        self._last_checked = checked
        return tensors, checked

    def check_one(self, value: object, index: int, side: str, name: str) -> Tensor:
        """Check the value given for one local tensor in full, and return its plain tensor."""
        label = f"the {side}'s {name}"
        shape = self._shapes[index]
        dtype = self._dtypes[index]
        tensor = check_plain(self._local_tensor(value, index, side, name), label)
        self._check_flat_range(value, tensor, index, label)
        # Libraries disagree on the shape of an empty shard, so any empty tensor will do for one.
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

    def _check_flat_range(self, value: object, tensor: Tensor, index: int, label: str) -> None:
        """Refuse a flat shard that is another range than the layout says, or that it has whole."""
        local = self._locals[index]
        place = flat_place(value)
        if place is None:
            if local.flat_range and tensor.shape != local.shape and tensor.numel():
                raise PydistError(
                    f"{label} has shape {tuple(tensor.shape)}, but the layout has a flat shard of "
                    "it; make this call outside GatheredParameters, as pydist needs no gather"
                )
        elif local.flat_range not in (None, place.range):
            raise PydistError(
                f"{label} is the range {place.range} of its tensor, but the layout says "
                f"{local.flat_range}; read the layout with layout_of"
            )
        elif local.window is not None and tensor.shape != local.shape:
            raise PydistError(
                f"{label} is a flat shard of ZeRO-3 or FSDP1, and the layout is of the model as it "
                "was before; take the model in, or call layout_of, after it has been sharded"
            )

    def _local_tensor(self, value: Any, index: int, side: str, name: str) -> Any:
        """A DTensor's shard, once its placements are found right. Any other value as it is."""
        if not isinstance(value, DTensor):
            return inner_weight(value)
        spec, placements = self._checked_placements.get(index, (None, None))
        if value._spec is not spec or value._spec.placements is not placements:
            self._check_placements(value, index, f"the {side}'s {name}")
        return inner_weight(value._local_tensor)

    def _check_placements(self, value: DTensor, index: int, label: str) -> None:
        """Refuse a DTensor of which this rank holds another part than the layout says."""
        local = self._locals[index]
        placed = placements_of(label, value)
        window = None
        if placed is not None:
            placements, coordinates = placed
            window = _cached_window(coordinates, placements, value.shape)
        if local.window not in (None, window) and 0 not in local.shape:
            raise PydistError(
                f"{label} is a DTensor whose placements {value.placements} give this rank "
                f"{window}, but the layout says {local.window}; read the layout with layout_of"
            )
        self._checked_placements[index] = value._spec, value.placements


_specs_by_shard: WeakKeyDictionary[LocalShard, TensorSpecs] = WeakKeyDictionary()


def specs_of(local_shard: LocalShard) -> TensorSpecs:
    """The specs of a rank's part of a layout. They are kept for as long as that part is."""
    if local_shard not in _specs_by_shard:
        _specs_by_shard[local_shard] = TensorSpecs(local_shard)
    return _specs_by_shard[local_shard]
