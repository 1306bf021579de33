"""Finds a layout's local tensors among a user's weights, and checks them. Nothing is written."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import filterfalse, repeat
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pydist.copy.memory import (
    Memory,
    as_bytes,
    check_apart,
    identity,
)
from pydist.core.errors import PydistError, some
from pydist.core.layouts.groups import ZERO_CENTERED
from pydist.core.models.wrappers import plain_names, unwrapped
from pydist.core.planning.rank_work import End, RankWork
from pydist.weights.binding.lease import Lease
from pydist.weights.binding.liveness import require_gathered, require_live
from pydist.weights.binding.specs import expected_of, local_tensor

Weights: TypeAlias = nn.Module | Mapping[str, Any]
"""A module, read afresh on each use, or a mapping from names to tensors, used as given."""

PLUS_ONE = "_plus_one"
"""Follows a weight's name in a layout, if its module keeps it as one less than it is stored."""

_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")


def entries_of(weights: Weights) -> Mapping[str, Any]:
    # Not named_parameters(): after a forward pass, FSDP2's root shows unsharded copies there.
    if isinstance(weights, nn.Module):
        return weights.state_dict(keep_vars=True)
    if not isinstance(weights, Mapping):
        raise PydistError(
            f"weights must be a module or a mapping of tensors, not {type(weights).__name__}; "
            "wrap a list of model chunks in nn.ModuleList"
        )
    return weights


class BoundTensors:
    """One side's tensors, for one run."""

    def __init__(self, weights: Weights | None, end: End, side: str) -> None:
        entries = {} if weights is None else entries_of(weights)
        self.extras: dict[str, Any] = {}
        """The entries that the layout does not know."""
        self.twins: list[tuple[int, int]] = []
        """A buffer that the layout ties to another but that has its own storage, and the other."""
        self._shifted: list[tuple[Tensor, Tensor]] = []
        """Weights, each with the copy that stands in for it, which is one more."""
        self.side = side
        self.weights = weights
        """What the tensors were found in."""
        self.lease: Lease | None = None
        """Only for a run that its caller does not wait for."""
        self.conventions = _conventions(weights, end.shard.settings)
        """What a module's config says of the layout's settings."""

        self._expected, self._others = expected_of(end), end.shard.others
        self._settings = end.shard.settings
        values = self._take(weights, entries, self._expected.every_name)
        aliases = values[len(end.shard.locals) :]
        del values[len(end.shard.locals) :]
        self._find(values)
        self._aliased: dict[str, Tensor] = {}
        has_more = self._find_aliases(aliases, end)
        self.check_settings(but=ZERO_CENTERED)
        if len(self._indices) < len(self._expected.used):
            self._require_all(end, "is None, but this rank holds" if weights is None else "lacks")
        self.memory = Memory(self._buffers, spans=None if has_more else self.checked.spans)
        if not has_more:
            self.checked.spans = self.memory.spans
        if isinstance(weights, Mapping):
            require_live(lambda: self.found, side)
        elif weights is not None:
            require_gathered(weights, side)

    def _find(self, values: list[Any]) -> None:
        """`values` are by local tensor. Those that are absent or not used get an empty buffer."""
        expected, count = self._expected, len(values)
        self._indices, self._names = expected.used, expected.names
        if len(expected.used) < count or any(map(is_, values, repeat(None))):
            self._indices = [index for index in expected.used if values[index] is not None]
            values = [values[index] for index in self._indices]
        self.given: list[Tensor] = values
        """The local tensors as they were given, which may be as DTensors."""
        self._tensors, self.checked = expected.check(values, self._indices, self.side)
        self._has_wrappers, self._buffers = self.checked.has_dtensors, self._tensors
        if len(values) < count:
            self._buffers = [_ABSENT] * count
            for index, tensor in zip(self._indices, self._tensors, strict=True):
                self._buffers[index] = tensor

    def _find_aliases(self, values: list[Any], end: End) -> bool:
        """Returns whether any has become a buffer."""
        if values:
            self.given, self._buffers = list(self.given), list(self._buffers)
            self._names = list(self._names)
        has_more = False
        for (name, index), value in zip(self._expected.aliases, values, strict=True):
            if value is not None and end.used[index]:
                tensor = self._aliased[name] = self._expected.check_one(
                    value, index, self.side, name
                )
                self.given.append(value)
                self._has_wrappers |= tensor is not value
                has_more |= self._place(tensor, index, name)
        return has_more

    def _require_all(self, end: End, state: str) -> None:
        absent = [end.shard.locals[i] for i in self._expected.used if self._buffers[i] is _ABSENT]
        if missing := [local.name for local in absent if 0 not in local.shape]:
            extras = some(self.extras, 3)
            instead = f"; it has {extras}, which the layout lacks" if extras else ""
            raise PydistError(f"the {self.side} {state} {some(missing)}{instead}")

    def _take(
        self, weights: Weights | None, entries: Mapping[str, Any], names: list[str]
    ) -> list[Any]:
        """The entries that have those names, perhaps with other wrappers. The rest are extras."""
        entries = entries if type(entries) in (dict, OrderedDict) else dict(entries.items())
        assert isinstance(entries, dict)
        values = self._expected.values_in(entries)
        has_all = not any(map(is_, values, repeat(None)))
        if len(entries) > len(names) or not has_all:
            self.extras = {x: entries[x] for x in filterfalse(self._expected.knows, entries)}
        if has_all:
            return values
        absent = [name for name, value in zip(names, values, strict=True) if value is None]
        keys = _keys(self.extras, absent)
        if isinstance(weights, nn.Module) and any(key not in self.extras for key in keys.values()):
            # A loader may fill buffers that state_dict() leaves out.
            buffers = dict(weights.named_buffers(remove_duplicate=False))
            self.extras |= {key: buffers[key] for key in keys.values() if key in buffers}
        if shifted := [x.removesuffix(PLUS_ONE) for x in absent if x.endswith(PLUS_ONE)]:
            for name, key in _keys(self.extras, shifted).items():
                if isinstance(weight := self.extras.pop(key, None), Tensor):
                    copy = self.extras[keys[name + PLUS_ONE]] = weight.detach() + 1
                    self._shifted.append((weight.detach(), copy))
        pairs = zip(names, values, strict=True)
        return [self.extras.pop(keys[name], None) if x is None else x for name, x in pairs]

    def write_back(self) -> None:
        """Of a destination, after a run."""
        for weight, copy in self._shifted:
            if any(copy is written for written in self.given):
                torch.sub(copy, 1, out=weight)

    @cached_property
    def found(self) -> dict[str, Tensor]:
        """The plain tensors, by the layout's names."""
        found = dict(zip(self._expected.named(self._indices), self._tensors, strict=True))
        if not self._aliased:
            return found
        found |= self._aliased
        return {name: found[name] for name in self._expected.in_order if name in found}

    @property
    def names(self) -> tuple[str, ...]:
        """Those of `found`."""
        expected = self._expected
        if len(self._indices) + len(self._aliased) == len(expected.in_order):
            return expected.in_order
        return tuple(self.found)

    @property
    def versioned(self) -> list[Tensor]:
        """Everything whose version counts a change to these tensors."""
        return [*self.given, *self._buffers] if self._has_wrappers else self.given

    def label(self, index: int) -> str:
        """A buffer's name in errors."""
        return _label(self.side, self._names, index)

    def check_settings(self, *, but: str | None = None) -> None:
        for name, value in self.conventions.items():
            if name != but and value != (wanted := self._settings[name])[0]:
                raise PydistError(
                    f"the {self.side} has {name}={value!r}, and its layout needs {wanted[0]!r}; "
                    f"{wanted[1]}"
                )

    def _place(self, tensor: Tensor, index: int, name: str) -> bool:
        """Returns whether the alias has become a buffer."""
        if self._buffers[index] is _ABSENT:
            self._buffers[index] = tensor
            return True
        tied = [index, *(twin for twin, other in self.twins if other == index)]
        if tensor.numel() and all(identity(self._buffers[i]) != identity(tensor) for i in tied):
            self.twins.append((len(self._buffers), index))
            self._names.append(name)
            self._buffers.append(tensor)
            return True
        return False

    def unplaced(self) -> dict[str, Any]:
        """The extras that have a value of their own."""
        known = {identity(tensor) for tensor in self.found.values()} if self.extras else set()
        return {
            name: value
            for name, value in self.extras.items()
            if value is not None
            if not (isinstance(value, Tensor) and identity(local_tensor(value)) in known)
        }

    def stray_parameters(self) -> list[str]:
        """The extras that are parameters in their own right, and so ought to be in the layout."""
        extras = {n: v for n, v in self.extras.items() if isinstance(v, nn.Parameter) and v.numel()}
        known = set(map(id, self.given)) if extras else set()
        strays = (name for name, value in extras.items() if id(value) not in known)
        return [name for name in strays if self._others.isdisjoint([name, unwrapped(name)])]


def lease(src: BoundTensors, dst: BoundTensors | None) -> list[Lease]:
    """Let another thread use them, until the leases are released."""
    leases = []
    for bound in filter(None, (src, dst)):
        bound.lease = Lease(bound.memory, partial(_label, bound.side, bound._names))
        bound.memory = bound.lease.memory
        leases.append(bound.lease)
    leases[0].watch(src.versioned, leases[1:])
    return leases


def _label(side: str, names: list[str], index: int) -> str:
    return f"the {side}'s {names[index]}"


def _conventions(weights: Weights | None, settings: Mapping[str, object]) -> dict[str, object]:
    """Wrappers and lists of model chunks have no config of their own, so the first one counts."""
    modules = weights.modules() if settings and isinstance(weights, nn.Module) else ()
    config = next((m.config for m in modules if hasattr(getattr(m, "config", 0), ZERO_CENTERED)), 0)
    return {name: getattr(config, name) for name in settings if hasattr(config, name)}


def _keys(entries: Mapping[str, Any], names: list[str]) -> dict[str, str]:
    """How `entries` spells names that it lacks, if it has them with other wrappers."""
    plain = {new: old for old, new in plain_names(map(str, entries)).items()}
    return {name: plain.get(unwrapped(name), name) for name in names}


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(as_bytes(a.contiguous()), as_bytes(b.to(a.device).contiguous()))


def _check_owned(module: nn.Module, dst: BoundTensors) -> None:
    """A state_dict hook may hand out copies, as FSDP1's does, and writes to those are lost."""
    if (ids := list(map(id, dst.given))) == dst.checked.owned:
        return
    # Megatron's DistributedDataParallel has a list called `buffers`.
    own = [local_tensor(tensor) for tensor in (*module.parameters(), *nn.Module.buffers(module))]
    known = set(map(id, own))
    strangers = [(name, t) for name, t in dst.found.items() if id(t) not in known and t.numel()]
    strangers = [(name, tensor) for name, tensor in strangers if not name.endswith(PLUS_ONE)]
    if strangers:
        storages = {tensor.untyped_storage()._cdata for tensor in own}
        for name, tensor in strangers:
            if tensor.untyped_storage()._cdata not in storages:
                raise PydistError(f"state_dict()'s {name} is a copy; pass the live tensors instead")
    dst.checked.owned = ids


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
    for twin, other in source.twins:
        if not _same_bits(source.memory.tensors[twin], source.memory.tensors[other]):
            raise PydistError(
                f"{source.label(twin)} differs from the tensor that it is tied to; "
                "if they are not meant to be tied, untie them in the model's config"
            )
    if work.is_full and (stale := target.stray_parameters()):
        raise PydistError(
            f"the plan leaves the destination's parameters {some(stale)} unwritten; "
            "if that is meant, select the others with only="
        )
    if isinstance(dst, nn.Module):
        _check_owned(dst, target)
    check_apart(target.memory, source.memory, (target.label, source.label))
    return source, target
