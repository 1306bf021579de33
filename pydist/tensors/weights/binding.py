"""Finds a layout's local tensors among a user's weights, and checks them. Nothing is written."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError, some
from pydist.core.layouts.groups import ZERO_CENTERED
from pydist.core.models.wrappers import plain_names, unwrapped
from pydist.core.planning.rank_work import End, RankWork
from pydist.tensors.copying.memory import (
    Memory,
    as_bytes,
    check_apart,
    identity,
)
from pydist.tensors.weights.roster import local_tensor, roster_of
from pydist.tensors.weights.staleness import warn_if_stale

Weights: TypeAlias = nn.Module | Mapping[str, Any]
"""A module, read afresh on each use, or a mapping from names to tensors, used as given."""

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


class Bound:
    """One side's tensors, for one run."""

    def __init__(self, weights: Weights | None, end: End, side: str) -> None:
        entries = {} if weights is None else entries_of(weights)
        self.extras = dict(entries)
        """The entries that the layout does not know."""
        self.twins: list[tuple[int, int]] = []
        """A buffer that the layout ties to another but that has its own storage, and the other."""
        self.side = side
        self.conventions = _conventions(weights, end.shard.settings)
        """What a module's config says of the layout's settings."""

        roster, self._others = roster_of(end), end.shard.others
        keys = _keys(self.extras, roster.every_name)
        if isinstance(weights, nn.Module) and any(key not in entries for key in keys.values()):
            # A loader may fill buffers that state_dict() leaves out.
            buffers = dict(weights.named_buffers(remove_duplicate=False))
            self.extras |= {key: buffers[key] for key in keys.values() if key in buffers}
        values = [self.extras.pop(keys.get(name, name), None) for name in roster.names]
        indices = [index for index in roster.used if values[index] is not None]
        self.given: list[Tensor] = [values[index] for index in indices]
        """The local tensors as they were given, which may be as DTensors."""
        tensors = roster.check(self.given, indices, side)
        self.found = dict(zip([roster.names[index] for index in indices], tensors, strict=True))
        """The plain ones, by the layout's names."""
        self._names, self._buffers = list(roster.names), [_ABSENT] * len(values)
        for index, tensor in zip(indices, tensors, strict=True):
            self._buffers[index] = tensor
        for name, index in roster.aliases:
            value = self.extras.pop(keys.get(name, name), None)
            if value is not None and end.used[index]:
                self.found[name] = roster.check_one(value, index, side, name)
                self.given.append(value)
                self._place(self.found[name], index, name)
        if roster.aliases:
            self.found = {x: self.found[x] for x in roster.every_name if x in self.found}
        absent = [end.shard.locals[i] for i in roster.used if self._buffers[i] is _ABSENT]
        missing = [local.name for local in absent if 0 not in local.shape]
        self._settings = end.shard.settings
        self.check_settings(but=ZERO_CENTERED)
        if missing:
            extras = some(self.extras, 3)
            instead = f"; it has {extras}, which the layout lacks" if extras else ""
            state = "is None, but this rank holds" if weights is None else "lacks"
            raise PydistError(f"the {side} {state} {some(missing)}{instead}")
        self.memory = Memory(self._buffers)
        if isinstance(weights, Mapping):
            warn_if_stale(self.found, side)

    def label(self, index: int) -> str:
        """A buffer's name in errors."""
        return f"the {self.side}'s {self._names[index]}"

    def check_settings(self, *, but: str | None = None) -> None:
        for name, value in self.conventions.items():
            if name != but and value != (wanted := self._settings[name])[0]:
                raise PydistError(
                    f"the {self.side} has {name}={value!r}, and its layout needs {wanted[0]!r}; "
                    f"{wanted[1]}"
                )

    def _place(self, tensor: Tensor, index: int, name: str) -> None:
        if self._buffers[index] is _ABSENT:
            self._buffers[index] = tensor
            return
        tied = [index, *(twin for twin, other in self.twins if other == index)]
        if tensor.numel() and all(identity(self._buffers[i]) != identity(tensor) for i in tied):
            self.twins.append((len(self._buffers), index))
            self._names.append(name)
            self._buffers.append(tensor)

    def stray_parameters(self) -> list[str]:
        """The extras that are parameters in their own right, and so ought to be in the layout."""
        extras = {n: v for n, v in self.extras.items() if isinstance(v, nn.Parameter) and v.numel()}
        known = set(map(id, self.given)) if extras else set()
        strays = (name for name, value in extras.items() if id(value) not in known)
        return [name for name in strays if self._others.isdisjoint([name, unwrapped(name)])]


def _conventions(weights: Weights | None, settings: Mapping[str, object]) -> dict[str, object]:
    """Wrappers and lists of model chunks have no config of their own, so the first one counts."""
    modules = weights.modules() if settings and isinstance(weights, nn.Module) else ()
    config = next((m.config for m in modules if hasattr(getattr(m, "config", 0), ZERO_CENTERED)), 0)
    return {name: getattr(config, name) for name in settings if hasattr(config, name)}


def _keys(entries: Mapping[str, Any], names: list[str]) -> dict[str, str]:
    """The keys of those names that `entries` spells with other wrappers."""
    if not (others := [name for name in names if name not in entries]):
        return {}
    plain = {new: old for old, new in plain_names(map(str, entries.keys() - names)).items()}
    return {name: plain.get(unwrapped(name), name) for name in others}


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(as_bytes(a.contiguous()), as_bytes(b.to(a.device).contiguous()))


def _check_owned(module: nn.Module, dst: Bound) -> None:
    """A state_dict hook may hand out copies, as FSDP1's does, and writes to those are lost."""
    own = [local_tensor(tensor) for tensor in (*module.parameters(), *module.buffers())]
    known = set(map(id, own))
    strangers = [(name, t) for name, t in dst.found.items() if id(t) not in known and t.numel()]
    if strangers:
        storages = {tensor.untyped_storage()._cdata for tensor in own}
        for name, tensor in strangers:
            if tensor.untyped_storage()._cdata not in storages:
                raise PydistError(f"state_dict()'s {name} is a copy; pass the live tensors instead")


def bind(work: RankWork, src: Weights | Bound | None, dst: Weights | None) -> tuple[Bound, Bound]:
    """Both sides' tensors, once it is certain that running `work` on them is right.

    A source that feeds several plans at once may come bound already, by the same layout.
    """
    source = src if isinstance(src, Bound) else Bound(src, work.src, "source")
    target = Bound(dst, work.dst, "destination")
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
