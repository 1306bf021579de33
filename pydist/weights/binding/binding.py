"""Finds a layout's local tensors among a user's weights, and checks them. Nothing is written.

This runs for every tensor on every run. The usual case, in which the weights have exactly the
layout's names, goes over the tensors only with `map` and other loops that run in C.
"""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import filterfalse, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from pydist.copy.memory import Memory, as_bytes, check_apart, identity
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.groups import ZERO_CENTERED
from pydist.core.models.names import plain_names, unwrapped
from pydist.core.planning.rank_work import LocalShard, RankWork
from pydist.integrations.torch.dtensor import local_tensor
from pydist.integrations.torch.shard_views import view_origin
from pydist.weights.binding.entries import Weights as Weights
from pydist.weights.binding.entries import entries_of as entries_of
from pydist.weights.binding.entries import finish_write, require_writable
from pydist.weights.binding.lease import Lease
from pydist.weights.binding.liveness import require_gathered, require_live
from pydist.weights.binding.specs import specs_of
from pydist.weights.binding.stages import as_module

PLUS_ONE = "_plus_one"
"""Follows a weight's name in a layout, if its module keeps it as one less than it is stored."""

_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")
"""The buffer of a local tensor that the weights lack, or that the plan does not use."""


class BoundTensors:
    """One side's live tensors for one run, found by the layout's names and checked against it.

    A *buffer* here is a plain tensor that the run may copy from or to. There is one for each of the
    shard's local tensors, at the same index, and then one for each twin.

    Args:
        weights: Where to find the tensors. None on a rank that holds nothing.
        end: This rank's part of the layout.
        side: "source" or "destination".

    Attributes:
        memory: The buffers.
        given: The local tensors and their aliases as they were given, which may be as DTensors.
        extras: The entries that the layout does not know.
        twins: For each alias that has storage of its own, the index of its buffer and the index of
            the buffer to which the layout ties it.
        conventions: The values that the module's config has for the layout's settings.
        lease: Set only for a run that its caller does not wait for.
    """

    def __init__(self, weights: Weights | None, end: LocalShard, side: str) -> None:
        self._specs = specs_of(end)
        weights = as_module(weights)
        entries = {} if weights is None else entries_of(weights, self._specs.knows)
        self._entries = entries
        self.weights = weights
        self.side = side
        self.extras: dict[str, Any] = {}
        self.twins: list[tuple[int, int]] = []
        self.lease: Lease | None = None
        self.conventions = _conventions(weights, end.shard.settings)
        self._settings = end.shard.settings
        self._unloaded_names = end.shard.others
        """The weights that the layout knows its loader never fills."""
        self._aliased: dict[str, Tensor] = {}
        """The plain tensor of each alias that was found."""
        self._shifted: list[tuple[Tensor, Tensor]] = []
        """Each weight that is kept as one less than it is stored, with its copy plus one."""

        values = self._take_values(entries)
        local_count = len(end.shard.locals)
        alias_values = values[local_count:]
        del values[local_count:]
        self._bind_locals(values)
        has_alias_buffers = self._bind_aliases(alias_values, end)

        # Whether a zero-centred norm is a fault depends on the other side, so `bind` decides.
        self.check_settings(but=ZERO_CENTERED)
        if len(self._indices) < len(self._specs.used):
            self._require_all_found(end)

        # The record of the local tensors can keep their spans only if they are all the buffers.
        if has_alias_buffers:
            self.memory = Memory(self._buffers, spans=None)
        else:
            self.memory = Memory(self._buffers, spans=self._checked.spans)
            self._checked.spans = self.memory.spans

        if isinstance(weights, Mapping):
            require_live(lambda: self.found, side)
        elif weights is not None:
            require_gathered(weights, side)

    def _take_values(self, entries: Mapping[str, Any]) -> list[Any]:
        """The entry for each of the layout's names, or None. The other entries become extras."""
        if type(entries) not in (dict, OrderedDict):
            entries = dict(entries.items())
        assert isinstance(entries, dict)
        values = self._specs.values_in(entries)
        has_all = not any(map(is_, values, repeat(None)))
        if len(entries) > len(values) or not has_all:
            unknown_keys = filterfalse(self._specs.knows, entries)
            self.extras = {key: entries[key] for key in unknown_keys}
        return values if has_all else self._completed_from_extras(values)

    def _completed_from_extras(self, values: list[Any]) -> list[Any]:
        """Fill the gaps in `values` with extras that have the same names under other wrappers."""
        names = self._specs.every_name
        absent = [name for name, value in zip(names, values, strict=True) if value is None]
        keys = _keys_for(absent, self.extras)

        is_still_absent = any(key not in self.extras for key in keys.values())
        if isinstance(self.weights, nn.Module) and is_still_absent:
            # A loader may fill buffers that state_dict() leaves out.
            buffers = dict(self.weights.named_buffers(remove_duplicate=False))
            self.extras |= {key: buffers[key] for key in keys.values() if key in buffers}
        self._shift_weights(keys)

        return [
            self.extras.pop(keys[name], None) if value is None else value
            for name, value in zip(names, values, strict=True)
        ]

    def _shift_weights(self, keys: Mapping[str, str]) -> None:
        """Replace each extra that the layout wants plus one with such a copy of it.

        `keys` gives the key in `extras` under which each absent name will be looked for.
        """
        names = [name.removesuffix(PLUS_ONE) for name in keys if name.endswith(PLUS_ONE)]
        if not names:
            return
        for name, key in _keys_for(names, self.extras).items():
            weight = self.extras.pop(key, None)
            if isinstance(weight, Tensor):
                shifted = weight.detach() + 1
                self.extras[keys[name + PLUS_ONE]] = shifted
                self._shifted.append((weight.detach(), shifted))

    def _bind_locals(self, values: list[Any]) -> None:
        """Check the value for each local tensor, and make the buffers of them."""
        specs = self._specs
        local_count = len(values)
        self._indices = specs.used
        """The indices of the local tensors that are used and were found."""
        if len(specs.used) < local_count or any(map(is_, values, repeat(None))):
            self._indices = [index for index in specs.used if values[index] is not None]
            values = [values[index] for index in self._indices]

        self.given: list[Tensor] = values
        self._tensors, self._checked = specs.check(values, self._indices, self.side)
        self._has_dtensors = self._checked.has_dtensors
        self._buffer_names = specs.names
        self._buffers = self._tensors
        if len(values) < local_count:
            self._buffers = [_ABSENT] * local_count
            for index, tensor in zip(self._indices, self._tensors, strict=True):
                self._buffers[index] = tensor

    def _bind_aliases(self, values: list[Any], end: LocalShard) -> bool:
        """Check the value for each alias. Returns whether any of them has become a buffer."""
        if not values:
            return False
        # These lists are about to grow, and are shared with one another or with the specs.
        self.given = list(self.given)
        self._buffers = list(self._buffers)
        self._buffer_names = list(self._buffer_names)

        has_alias_buffers = False
        for (name, index), value in zip(self._specs.aliases, values, strict=True):
            if value is None or not end.used[index]:
                continue
            tensor = self._specs.check_one(value, index, self.side, name)
            self._aliased[name] = tensor
            self.given.append(value)
            self._has_dtensors |= tensor is not value
            has_alias_buffers |= self._add_alias_buffer(tensor, index, name)
        return has_alias_buffers

    def _add_alias_buffer(self, tensor: Tensor, index: int, name: str) -> bool:
        """Make an alias of local tensor `index` a buffer, unless one has its memory already.

        Returns whether it has become one: in place of an absent tensor, or as a twin.
        """
        if self._buffers[index] is _ABSENT:
            self._buffers[index] = tensor
            return True
        if not tensor.numel():
            return False
        tied_indices = [index, *(twin for twin, original in self.twins if original == index)]
        if any(identity(self._buffers[tied]) == identity(tensor) for tied in tied_indices):
            return False
        self.twins.append((len(self._buffers), index))
        self._buffer_names.append(name)
        self._buffers.append(tensor)
        return True

    def _require_all_found(self, end: LocalShard) -> None:
        """Refuse weights that lack a local tensor which is used and has any elements."""
        absent = [end.shard.locals[i] for i in self._specs.used if self._buffers[i] is _ABSENT]
        missing = [local.name for local in absent if 0 not in local.shape]
        if not missing:
            return
        fault = "is None, but this rank holds" if self.weights is None else "lacks"
        extras = abbreviate(self.extras, 3)
        instead = f"; it has {extras}, which the layout lacks" if extras else ""
        raise PydistError(f"the {self.side} {fault} {abbreviate(missing)}{instead}")

    @cached_property
    def found(self) -> dict[str, Tensor]:
        """The plain tensors, by the layout's names and in its order."""
        found = dict(zip(self._specs.names_at(self._indices), self._tensors, strict=True))
        if not self._aliased:
            return found
        found |= self._aliased
        return {name: found[name] for name in self._specs.names_in_order if name in found}

    @property
    def names(self) -> tuple[str, ...]:
        """The keys of `found`, which is not made for them if nothing is absent."""
        every_name = self._specs.names_in_order
        if len(self._indices) + len(self._aliased) == len(every_name):
            return every_name
        return tuple(self.found)

    @property
    def versioned(self) -> list[Tensor]:
        """The tensors whose version counters count writes to these: DTensors and shards alike."""
        return [*self.given, *self._buffers] if self._has_dtensors else self.given

    def label(self, index: int) -> str:
        """A buffer's name in errors."""
        return _label(self.side, self._buffer_names, index)

    def check_settings(self, *, but: str | None = None) -> None:
        """Refuse a module whose config contradicts a setting of the layout, other than `but`."""
        for name, value in self.conventions.items():
            if name == but:
                continue
            wanted, advice = self._settings[name]
            if value != wanted:
                raise PydistError(
                    f"the {self.side} has {name}={value!r}, and its layout needs {wanted!r}; "
                    f"{advice}"
                )

    def write_back(self) -> None:
        """After a run has written a destination, carry that on to the other forms of each weight.

        Those are the weight behind a copy plus one, and whatever its trainer derives from it.
        """
        for weight, shifted in self._shifted:
            if any(shifted is written for written in self.given):
                torch.sub(shifted, 1, out=weight)
        finish_write(self._entries, self.given)

    def unplaced(self) -> dict[str, Any]:
        """The extras that have a value of their own: not None, and no alias of a bound tensor."""
        if not self.extras:
            return {}
        bound = {identity(tensor) for tensor in self.found.values()}

        def is_bound(value: object) -> bool:
            return isinstance(value, Tensor) and identity(local_tensor(value)) in bound

        return {
            name: value
            for name, value in self.extras.items()
            if value is not None and not is_bound(value)
        }

    def stray_parameters(self) -> list[str]:
        """The extras that are parameters in their own right, and so ought to be in the layout."""
        parameters = {
            name: value
            for name, value in self.extras.items()
            if isinstance(value, nn.Parameter) and value.numel()
        }
        if not parameters:
            return []
        bound_ids = set(map(id, self.given))
        strays = (name for name, value in parameters.items() if id(value) not in bound_ids)
        return [name for name in strays if self._unloaded_names.isdisjoint([name, unwrapped(name)])]


def bind(
    work: RankWork, src: Weights | BoundTensors | None, dst: Weights | None
) -> tuple[BoundTensors, BoundTensors]:
    """Both sides' tensors, once it is certain that running `work` on them is right.

    A source that feeds several plans at once may come bound already, by the same layout.
    """
    source = src if isinstance(src, BoundTensors) else BoundTensors(src, work.src, "source")
    target = BoundTensors(dst, work.dst, "destination")
    if not work.within_megatron:
        source.check_settings()
        target.check_settings()
    _require_equal_twins(source)
    if work.is_full and (unwritten := target.stray_parameters()):
        raise PydistError(
            f"the plan leaves the destination's parameters {abbreviate(unwritten)} unwritten; "
            "if that is meant, select the others with only="
        )
    if isinstance(target.weights, nn.Module):
        _require_own_tensors(target.weights, target)
    require_writable(target._entries)
    check_apart(target.memory, source.memory, (target.label, source.label))
    return source, target


def lease(src: BoundTensors, dst: BoundTensors | None) -> list[Lease]:
    """Let another thread use both sides' tensors, until the leases are released.

    The source is also watched for writes.
    """
    leases = []
    for bound in filter(None, (src, dst)):
        # Not `bound.label`: the lease would then keep its owner alive, in a cycle.
        label = partial(_label, bound.side, bound._buffer_names)
        bound.lease = Lease(bound.memory, label)
        bound.memory = bound.lease.memory
        leases.append(bound.lease)
    source_lease, *written = leases
    source_lease.watch(src.versioned, written)
    return leases


def _label(side: str, buffer_names: list[str], index: int) -> str:
    return f"the {side}'s {buffer_names[index]}"


def _conventions(weights: Weights | None, settings: Mapping[str, object]) -> dict[str, object]:
    """The values that a Megatron model's config has for a layout's settings.

    Wrappers and lists of model chunks have no config of their own, so the first config counts.
    """
    if not settings or not isinstance(weights, nn.Module):
        return {}
    for module in weights.modules():
        config = getattr(module, "config", None)
        if hasattr(config, ZERO_CENTERED):
            return {name: getattr(config, name) for name in settings if hasattr(config, name)}
    return {}


def _keys_for(names: list[str], entries: Mapping[str, Any]) -> dict[str, str]:
    """The key under which `entries` has each name with other wrappers, or else the name itself."""
    keys_by_plain_name = {plain: key for key, plain in plain_names(map(str, entries)).items()}
    return {name: keys_by_plain_name.get(unwrapped(name), name) for name in names}


def _require_equal_twins(source: BoundTensors) -> None:
    """Refuse tied tensors that differ in any bit, since only one of them would be sent."""
    for twin_index, original_index in source.twins:
        twin = source.memory.tensors[twin_index]
        original = source.memory.tensors[original_index].to(twin.device)
        if not torch.equal(as_bytes(twin.contiguous()), as_bytes(original.contiguous())):
            raise PydistError(
                f"{source.label(twin_index)} differs from the tensor that it is tied to; "
                "if they are not meant to be tied, untie them in the model's config"
            )


def _require_own_tensors(module: nn.Module, dst: BoundTensors) -> None:
    """Refuse the copies that a state_dict hook may hand out, since writes are lost."""
    given_ids = list(map(id, dst.given))
    if given_ids == dst._checked.owned_ids:
        return
    # Not module.buffers(): Megatron's DistributedDataParallel has a list of that name.
    own = [local_tensor(tensor) for tensor in (*module.parameters(), *nn.Module.buffers(module))]
    own_ids = set(map(id, own))
    others = {
        name: tensor
        for name, tensor in dst.found.items()
        if id(tensor) not in own_ids and tensor.numel() and not name.endswith(PLUS_ONE)
    }
    if others:
        # A view of one of the module's own tensors is as good as that tensor.
        own_storages = {tensor.untyped_storage()._cdata for tensor in own}
        for name, tensor in others.items():
            if view_origin(tensor) is None and tensor.untyped_storage()._cdata not in own_storages:
                raise PydistError(f"state_dict()'s {name} is a copy; pass the live tensors instead")
    dst._checked.owned_ids = given_ids
