"""Prepares the writes that restore objects, state dicts and generators, and reads plain values.

These entries are saved rank by rank, and pydist cannot cut them anew as it cuts a tensor. So the
question for each is whether it fits another layout. One that all ranks saved alike does, unless it
is a loader's count of its own samples. Random streams are dealt out to the new ranks. Anything
else is refused, unless the caller names it in `any_size`.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pydist.checkpoint.formats.param_groups import (
    GroupOrigin,
    any_group_moved,
    is_scheduler_state,
    regroup_schedule,
)
from pydist.checkpoint.formats.training_state import EntryKind
from pydist.checkpoint.state.entries import generators, loaders, state_dicts
from pydist.checkpoint.state.entries.kinds import objects_within
from pydist.checkpoint.state.entries.wrappers import is_optimizer, torch_optimizer
from pydist.checkpoint.state.modules import take_module
from pydist.checkpoint.state.restoring import LoadPlan
from pydist.checkpoint.state.saved import SavedValue
from pydist.core.errors import PydistError
from pydist.core.job.sampling import stream_sources
from pydist.core.models.names import SkipPatterns
from pydist.shell.collective import Collective
from pydist.shell.packing import packed_bytes, state_accessors, tensors_by_path

_StreamDigests: TypeAlias = dict[str, str]
"""The digests of one rank's streams, by the streams' names."""


class ObjectRestorer:
    """Adds the entries that are neither modules nor optimizers to a load's plan.

    Every method whose name begins with `add` is collective.

    Args:
        channel: The load.
        plan: Takes the writes. It has the modules already.
        any_size: The entries that the caller says are right on any number of ranks.
        is_same_layout: Whether every rank has the part of each module that it had.

    Attributes:
        group_origins: By the id of each restored torch optimizer, where its groups were.
    """

    def __init__(
        self, channel: Collective, plan: LoadPlan, any_size: SkipPatterns, *, is_same_layout: bool
    ) -> None:
        self._channel = channel
        self._plan = plan
        self._saved = plan.saved
        self._any_size = any_size
        self._is_same_layout = is_same_layout
        self._is_same_size = channel.size == plan.saved.size
        self.group_origins: dict[int, Sequence[GroupOrigin]] = {}

    def add_value(self, name: str, live: Any) -> Any:
        """Return a saved plain value. Any tensors in `live`, the listed value, are filled too."""
        with self._channel.all_or_raise():
            state_dicts.refuse_copies(live, name)
        saved, value = self._read(name, "value", live)
        with self._channel.all_or_raise():
            if not self._is_same_size:
                if loaders.has_sample_counts(value):
                    self._refuse_sample_counts(name)
                self._require_equal_on_all_ranks(name, saved)
            self._plan.writes += state_dicts.writes_into(live, value, name)
        return value

    def add_owner_of_state_dict(self, name: str, owner: Any) -> None:
        """Restore a module or an optimizer of which the save listed only the `state_dict()`."""
        is_module = isinstance(owner, nn.Module)
        with self._channel.all_or_raise():
            live = owner.state_dict() if is_module else self._empty_moments(name, owner)
        saved, state = self._read(name, "value", live)
        with self._channel.all_or_raise():
            if not self._is_same_layout:
                self._require_equal_on_all_ranks(name, saved)
            if is_module:
                self._plan.writes += state_dicts.writes_into(live, state, name, has_owner=True)
                self._plan.writes.append(partial(owner.load_state_dict, live))
            else:
                _require_same_group_sizes(name, owner, state)
                self._plan.writes.append(partial(owner.load_state_dict, state))

    def add_object(self, name: str, saved_kind: EntryKind, owner: Any) -> None:
        """Restore anything that has `load_state_dict`."""
        with self._channel.all_or_raise():
            live = owner.state_dict()
        saved, state = self._read(name, saved_kind, live)
        with self._channel.all_or_raise():
            saved_details = self._saved.details(name)
            details = saved_details.read(self._channel.rank) if saved_details else {}
            if not self._is_same_layout:
                self._require_object_fits(name, owner, saved, state, live, details)
            state = state_dicts.in_live_form(state, live)
            state = self._for_live_groups(name, owner, state, live)
            self._plan.writes.append(partial(owner.load_state_dict, state))
            self._plan.writes.append(partial(loaders.finish_resuming, owner, details))

    def add_generator(self, name: str, generator: object) -> None:
        """Restore a generator that the state lists."""
        with self._channel.all_or_raise():
            accessors = state_accessors(generator)
            assert accessors is not None
            live = accessors.get()
            saved = self._saved.value(name, "generator", live, {})
        live_streams = generators.split_streams(live)
        streams = _resumed_streams(
            self._channel,
            saved,
            self._saved.size,
            live_streams,
            is_same_layout=self._is_same_layout,
        )
        state = generators.join_streams(live_streams | streams)
        self._plan.writes.append(partial(accessors.set, state))

    def add_global_generators(self, saved: SavedValue) -> None:
        """Restore the global generators. Add them last: a `load_state_dict` may draw from them."""
        with self._channel.all_or_raise():
            tensors: list[Tensor] = []
            for matched in self._plan.modules.values():
                tensors += matched.module.bound.found.values()
            had_accelerator = saved.read(self._channel.rank).keys() > generators.HOST_STREAMS
            accelerators = generators.accelerators_of(tensors, may_start=had_accelerator)
            live = generators.global_streams(accelerators)
        streams = _resumed_streams(
            self._channel, saved, self._saved.size, live, is_same_layout=self._is_same_layout
        )
        self._plan.writes.append(partial(generators.set_global_streams, streams, accelerators))

    def fits_without_resuming(self, name: str) -> bool:
        """Whether a load of weights alone returns a saved value that the state does not list.

        Such a load does without the values that have DTensors, or that fit only the saved ranks.
        """
        saved = self._saved.value(name, "value", None, {})
        if saved.tensors is not None:
            return False
        if self._is_same_size or self._any_size.matches(name):
            return True
        return not (saved.differs_by_rank or loaders.has_sample_counts(saved.read(0)))

    def _read(self, name: str, kind: EntryKind, live: Any) -> tuple[SavedValue, Any]:
        """Collective. A saved entry, and its value for this rank.

        Where that had a DTensor, it has the tensor at the same path in `live`. The write that
        fills those tensors is added to the plan.
        """
        channel = self._channel
        with channel.all_or_raise() as ballot:
            live_tensors = tensors_by_path(live, name)
            if not self._saved.is_native:
                live_tensors = {
                    path: tensor
                    for path, tensor in live_tensors.items()
                    if isinstance(tensor, DTensor)
                }
            saved = self._saved.value(name, kind, live, live_tensors)
            value = saved.read(channel.rank)
            to_fill = {
                path: tensor
                for path, tensor in tensors_by_path(value, name).items()
                if tensor is live_tensors.get(path)
            }
            ballot.vote("has shards", bool(saved.tensors and to_fill))

        if any(ballot.values("has shards", bool)):
            layout = take_module(channel, name, to_fill).layout
            with channel.all_or_raise():
                assert saved.tensors is not None
                self._plan.add_tensors(saved.tensors, layout, to_fill)
        return saved, value

    def _empty_moments(self, name: str, optimizer: Any) -> dict[str, Any]:
        """A `state_dict` with new tensors, for the moments that were DTensors to be read into.

        A fresh optimizer has no moments yet.
        """
        reader = self._saved.value(name, "value", None, {}).tensors
        headers = reader.headers if reader else None
        parameters: list[Tensor] = []
        for group in optimizer.param_groups:
            parameters += group["params"]

        state: dict[int, dict[str, Tensor]] = {}
        for path, (_, dtype) in (headers or {}).items():
            match = re.search(r"\bstate\.(?P<number>\d+)\.(?P<key>.+)", path)
            if match is None:
                continue
            number = int(match["number"])
            if number < len(parameters):
                moment = torch.empty_like(parameters[number].detach(), dtype=getattr(torch, dtype))
                state.setdefault(number, {})[match["key"]] = moment
        return {"state": state}

    def _refuse_unless_any_size(self, name: str, reason: str) -> None:
        if not self._any_size.matches(name):
            raise PydistError(
                f'{reason}. Pass skip="{name}" to go on without it, or any_size="{name}" if rank r '
                f"may take what rank r % {self._saved.size} saved"
            )

    def _require_equal_on_all_ranks(self, name: str, saved: SavedValue) -> None:
        if saved.differs_by_rank:
            self._refuse_unless_any_size(
                name,
                f"{name} differed between the {self._saved.size} ranks that saved it, and so "
                "fits no other layout",
            )

    def _refuse_sample_counts(self, name: str) -> None:
        self._refuse_unless_any_size(
            name,
            f"{name} holds each rank's place in its own share of the data, as {self._saved.size} "
            "ranks divided it, so in this layout it would skip or repeat samples; pydist.loader "
            "resumes in any layout",
        )

    def _require_object_fits(
        self,
        name: str,
        owner: Any,
        saved: SavedValue,
        state: Any,
        live: Any,
        details: Mapping[str, Any],
    ) -> None:
        """Refuse an object whose saved `state` would be wrong in this other layout."""
        if not loaders.counts_own_samples(owner, state):
            self._require_equal_on_all_ranks(name, saved)
            return

        # That all ranks saved the same count does not make it fit: their shares must be the same.
        shares = loaders.loader_details(owner, live).get("shares")
        if shares is None or shares != details.get("shares"):
            self._refuse_sample_counts(name)
        elif not self._is_same_size:
            self._require_equal_on_all_ranks(name, saved)

    def _for_live_groups(self, name: str, owner: Any, state: Any, live: Any) -> Any:
        """Make a scheduler's state follow its optimizer's groups. Any other stays as it is."""
        held = [torch_optimizer(inner) for inner in objects_within(owner) if is_optimizer(inner)]
        optimizers = {id(optimizer): optimizer for optimizer in held if optimizer is not None}

        # For each optimizer that it may be scheduling, where that one's groups were.
        candidates = [self.group_origins[key] for key in optimizers if key in self.group_origins]
        if not held and is_scheduler_state(state):
            candidates = list(self.group_origins.values())
        if len(optimizers) == 1 and not candidates:
            # Its optimizer is not being loaded, so only the number of groups can be checked.
            (optimizer,) = optimizers.values()
            unknown_origins = [GroupOrigin(None, {}) for _ in optimizer.param_groups]
            candidates = [unknown_origins]

        if len(candidates) == 1 and len(optimizers) <= 1:
            return regroup_schedule(state, live, candidates[0], name, packed_bytes)
        if is_scheduler_state(state) and any(map(any_group_moved, candidates)):
            raise PydistError(
                f"{name} has schedules for groups that are not in the saved order; list each "
                "scheduler as an entry of its own, or give the groups in that order"
            )
        return state


def _require_same_group_sizes(name: str, optimizer: Any, saved_state: Any) -> None:
    """Refuse now what the optimizer's `load_state_dict` would refuse amid the writes."""
    groups = saved_state.get("param_groups") if isinstance(saved_state, Mapping) else None
    if groups is None:
        raise PydistError(f"{name!r} is a saved value, and no optimizer")
    saved_sizes = [len(group["params"]) for group in groups]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != saved_sizes:
        raise PydistError(
            f"{name} has groups of {sizes} parameters, and its state_dict() was saved with "
            f"{saved_sizes}; give it the same groups"
        )


def _digests(streams: Mapping[str, Any]) -> _StreamDigests:
    return {
        name: hashlib.sha256(packed_bytes(stream, name)).hexdigest()[:16]
        for name, stream in streams.items()
    }


def _gather_digests(
    channel: Collective, saved: SavedValue, saved_size: int, live: Mapping[str, Any]
) -> tuple[dict[int, _StreamDigests], dict[int, _StreamDigests]]:
    """Collective. The digests of the saved streams and of the live ones, each by rank."""
    with channel.all_or_raise() as ballot:
        # The ranks divide the saved files among them, so that none reads them all.
        read_here = []
        for saved_rank in range(channel.rank, saved_size, channel.size):
            read_here.append(
                (saved_rank, _digests(generators.split_streams(saved.read(saved_rank))))
            )
        ballot.vote("streams", (channel.rank, _digests(live), read_here))

    saved_digests: dict[int, _StreamDigests] = {}
    live_digests: dict[int, _StreamDigests] = {}
    votes = ballot.values("streams", tuple[int, _StreamDigests, list[tuple[int, _StreamDigests]]])
    for rank, digests, read_there in votes:
        live_digests[rank] = digests
        saved_digests.update(read_there)
    return saved_digests, live_digests


def _resumed_streams(
    channel: Collective,
    saved: SavedValue,
    saved_size: int,
    live: Mapping[str, Any],
    *,
    is_same_layout: bool,
) -> dict[str, Any]:
    """Collective. The streams that this rank goes on with, by name.

    In another layout, `stream_sources` decides from the streams' digests which saved stream each
    rank takes, and which ranks branch off with a new seed.

    Args:
        channel: The load.
        saved: A generator's saved state.
        saved_size: The number of ranks that saved it.
        live: The streams that the generator has now.
        is_same_layout: Whether the layout is the one that was saved.
    """
    if is_same_layout:
        with channel.all_or_raise():
            return generators.split_streams(saved.read(channel.rank))

    if not saved.differs_by_rank:
        saved_size = min(saved_size, 2)  # Two ranks that saved the same stand for any number.
    saved_digests, live_digests = _gather_digests(channel, saved, saved_size, live)
    streams = {}
    with channel.all_or_raise():
        for name in live:
            saved_ranks = [rank for rank in range(saved_size) if name in saved_digests[rank]]
            if not saved_ranks:
                continue
            live_ranks = [rank for rank in range(channel.size) if name in live_digests[rank]]
            digests_then = [saved_digests[rank][name] for rank in saved_ranks]
            digests_now = [live_digests[rank][name] for rank in live_ranks]
            source = stream_sources(digests_then, digests_now)[live_ranks.index(channel.rank)]

            stream = generators.split_streams(saved.read(saved_ranks[source.saved_rank]))[name]
            if source.branch is not None:
                # The seed depends on the saved state, so a later resume repeats no numbers.
                text = f"{digests_then[source.saved_rank]} {source.branch}"
                seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
                stream = generators.seeded_like(stream, seed)
            # A generator of an unknown kind cannot be seeded, and stays as it is.
            streams[name] = live[name] if stream is None else stream
    return streams
