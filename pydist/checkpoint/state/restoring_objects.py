"""Prepares the writes that restore objects, state dicts and generators, and reads plain values."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.checkpoint.formats.training_state import Kind
from pydist.checkpoint.state.entries import generators, loaders, schedulers, state_dicts
from pydist.checkpoint.state.entries.objects import access_to
from pydist.checkpoint.state.entries.optimizers import torch_optimizer
from pydist.checkpoint.state.entries.schedulers import GroupOrigin
from pydist.checkpoint.state.generators import resumed_streams
from pydist.checkpoint.state.modules import place
from pydist.checkpoint.state.restoring import Restorer
from pydist.checkpoint.state.saved import Own, Value
from pydist.core.errors import PydistError
from pydist.core.models.skipping import Skip
from pydist.shell.channel import Collective
from pydist.shell.packing import tensors_in


class ObjectRestorer:
    """Restores the entries that are neither modules nor optimizers. Its methods are collective.

    Args:
        channel: The load.
        restorer: Takes the writes.
        any_size: The entries that the caller says are right on any number of ranks.
        is_same: Whether every rank has the part of each module that it had.

    Attributes:
        origins: By the id of each restored torch optimizer, where its groups were.
    """

    def __init__(
        self, channel: Collective, restorer: Restorer, any_size: Skip, *, is_same: bool
    ) -> None:
        self._channel = channel
        self._restorer = restorer
        self._saved = restorer.saved
        self._any_size = any_size
        self._is_same = is_same
        self._has_size = channel.size == self._saved.size
        self.origins: dict[int, Sequence[GroupOrigin]] = {}

    def _read(self, name: str, kind: Kind, live: Any) -> tuple[Value, Any]:
        """This rank's saved value. What was a DTensor is the tensor at its place in `live`."""
        channel = self._channel
        with channel.all_or_raise() as ballot:
            tensors = tensors_in(live, name)
            if not isinstance(self._saved, Own):
                tensors = {path: x for path, x in tensors.items() if isinstance(x, DTensor)}
            value = self._saved.value(name, kind, live, tensors)
            found = value.read(channel.rank)
            sharded = {
                x: its for x, its in tensors_in(found, name).items() if tensors.get(x) is its
            }
            ballot.vote("has shards", bool(value.tensors and sharded))
        if any(ballot.values("has shards", bool)):
            placed = place(channel, name, sharded, None, None)
            with channel.all_or_raise():
                assert value.tensors is not None
                self._restorer.fill(value.tensors, placed.layout, sharded)
        return value, found

    def _refuse_other_layout(self, name: str, fact: str) -> None:
        if not self._any_size.matches(name):
            raise PydistError(
                f'{fact}. Pass skip="{name}" to go on without it, or any_size="{name}" if rank r '
                f"may take what rank r % {self._saved.size} saved"
            )

    def _require_one_for_all(self, name: str, value: Value) -> None:
        if value.differs:
            self._refuse_other_layout(
                name,
                f"{name} differed between the {self._saved.size} ranks that saved it, and so "
                "fits no other layout",
            )

    def _refuse_counts(self, name: str) -> None:
        self._refuse_other_layout(
            name,
            f"{name} holds each rank's place in its own share of the data, as {self._saved.size} "
            "ranks divided it, so in this layout it would skip or repeat samples; pydist.loader "
            "resumes in any layout",
        )

    def can_return(self, name: str, *, resumes: bool) -> bool:
        """Whether a saved value that the state does not list is to be read. Not collective.

        A load of weights alone does without the values that fit only the saved ranks.
        """
        if resumes:
            return True
        value = self._saved.value(name, "value", None, {})
        if value.tensors is not None:
            return False
        if self._has_size or self._any_size.matches(name):
            return True
        return not (value.differs or loaders.has_counts(value.read(0)))

    def value(self, name: str, live: Any) -> Any:
        """A plain value. The tensors of `live`, which the state lists for it, are filled too."""
        with self._channel.all_or_raise():
            state_dicts.refuse_copies(live, name)
        value, found = self._read(name, "value", live)
        with self._channel.all_or_raise():
            if not self._has_size:
                if loaders.has_counts(found):
                    self._refuse_counts(name)
                self._require_one_for_all(name, value)
            self._restorer.writes += state_dicts.writes_into(live, found, name)
        return found

    def saved_as_state_dict(self, name: str, owner: Any) -> None:
        """A module or an optimizer, of which only the `state_dict()` was listed in the save."""
        is_module = isinstance(owner, nn.Module)
        with self._channel.all_or_raise():
            live = owner.state_dict() if is_module else self._stand_ins(name, owner)
        value, found = self._read(name, "value", live)
        with self._channel.all_or_raise():
            if not self._is_same:
                self._require_one_for_all(name, value)
            if is_module:
                self._restorer.writes += state_dicts.writes_into(live, found, name, has_owner=True)
            else:
                _require_numbered_alike(name, owner, found)
            self._restorer.writes.append(
                partial(owner.load_state_dict, live if is_module else found)
            )

    def _stand_ins(self, name: str, optimizer: Any) -> dict[str, Any]:
        """A fresh optimizer has no moments yet, for those that were DTensors to be read into."""
        contents = self._saved.value(name, "value", None, {}).tensors
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for path, (_, dtype) in ((contents and contents.headers) or {}).items():
            match = re.search(r"\bstate\.(\d+)\.(.+)", path)
            if match and int(match[1]) < len(parameters):
                parameter = parameters[int(match[1])].detach()
                moment = torch.empty_like(parameter, dtype=getattr(torch, dtype))
                state.setdefault(int(match[1]), {})[match[2]] = moment
        return {"state": state}

    def stateful(self, name: str, kind: Kind, owner: Any) -> None:
        """Anything with `load_state_dict`. `kind` is what it was saved as."""
        with self._channel.all_or_raise():
            live = owner.state_dict()
        value, found = self._read(name, kind, live)
        with self._channel.all_or_raise():
            saved_details = self._saved.details(name)
            details = saved_details.read(self._channel.rank) if saved_details else {}
            if not self._is_same:
                self._require_fit(name, owner, value, found, live, details)
            found = self._for_live_groups(name, owner, state_dicts.in_live_form(found, live), live)
            self._restorer.writes.append(partial(owner.load_state_dict, found))
            self._restorer.writes.append(partial(loaders.finish_resuming, owner, details))

    def _require_fit(
        self, name: str, owner: Any, value: Value, found: Any, live: Any, details: Mapping[str, Any]
    ) -> None:
        """In another layout. That all ranks saved the same does not make a loader's count fit."""
        if not loaders.counts_own_samples(owner, found):
            self._require_one_for_all(name, value)
            return
        shares = loaders.details_of(owner, live).get("shares")
        if shares is None or shares != details.get("shares"):
            self._refuse_counts(name)
        elif not self._has_size:
            self._require_one_for_all(name, value)

    def _for_live_groups(self, name: str, owner: Any, found: Any, live: Any) -> Any:
        """A scheduler's state follows its optimizer's groups. Any other state stays as it is."""
        held = [torch_optimizer(optimizer) for optimizer in schedulers.optimizers_of(owner)]
        optimizers = {id(optimizer): optimizer for optimizer in held if optimizer is not None}
        candidates = [self.origins[key] for key in optimizers if key in self.origins]
        if not held and schedulers.is_schedule(found):
            candidates = list(self.origins.values())
        if len(optimizers) == 1 and not candidates:
            # Its optimizer is not being loaded, so only the number of groups can be checked.
            (optimizer,) = optimizers.values()
            candidates = [[GroupOrigin(None, {})] * len(optimizer.param_groups)]

        if len(candidates) == 1 and len(optimizers) <= 1:
            return schedulers.regrouped(found, live, candidates[0], name)
        if schedulers.is_schedule(found) and any(map(schedulers.has_moved, candidates)):
            raise PydistError(
                f"{name} has schedules for groups that are not in the saved order; list each "
                "scheduler as an entry of its own, or give the groups in that order"
            )
        return found

    def generator(self, name: str, generator: object) -> None:
        """One that the state lists."""
        with self._channel.all_or_raise():
            access = access_to(generator)
            assert access is not None
            live = access.get()
            value = self._saved.value(name, "generator", live, {})
        streams = resumed_streams(
            self._channel,
            value,
            self._saved.size,
            generators.streams_in(live),
            is_same=self._is_same,
        )
        state = generators.state_of(generators.streams_in(live) | streams)
        self._restorer.writes.append(partial(access.set, state))

    def global_generators(self, saved: Value) -> None:
        """They are set last, since an object's `load_state_dict` may draw from them."""
        with self._channel.all_or_raise():
            modules = (placed for placed, _ in self._restorer.modules.values())
            tensors = (tensor for placed in modules for tensor in placed.bound.found.values())
            had_accelerator = saved.read(self._channel.rank).keys() > generators.ON_HOST
            accelerators = generators.accelerators_of(tensors, may_start=had_accelerator)
            live = generators.global_streams(accelerators)
        streams = resumed_streams(
            self._channel, saved, self._saved.size, live, is_same=self._is_same
        )
        self._restorer.writes.append(partial(generators.set_global_streams, streams, accelerators))


def _require_numbered_alike(name: str, optimizer: Any, saved: Any) -> None:
    """`load_state_dict` would say so too, but only after the modules have been written."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if groups is None:
        raise PydistError(f"{name!r} is a saved value, and no optimizer")
    saved_sizes = [len(group["params"]) for group in groups]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != saved_sizes:
        raise PydistError(
            f"{name} has groups of {sizes} parameters, and its state_dict() was saved with "
            f"{saved_sizes}; give it the same groups"
        )
