"""Finds out what a training state consists of, and checks it. Its tensors are not yet read.

Sharded tensors go into *bundles*, each of which is later written like a checkpoint. Everything else
is packed at once into small files of *values*, one for each rank or one that all ranks share.
"""

import hashlib
import re
import zlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.checkpoint.bad_steps import masks_in
from pydist.checkpoint.companions import AuxFiles, companions_of
from pydist.checkpoint.formats.checkpoint import saved_model
from pydist.checkpoint.formats.training_state import (
    MODEL,
    Assignment,
    Entry,
    Kind,
    Settings,
    StateListing,
    assignments_in,
    settings_of,
)
from pydist.checkpoint.state.entries import generators, loaders, optimizers
from pydist.checkpoint.state.entries.objects import access_to
from pydist.checkpoint.state.modules import Layouts, Placed, arrangements_of, kinds_in, place
from pydist.checkpoint.state.moments import (
    Located,
    Moment,
    dtypes_of,
    firsts_of,
    locate_slots,
    order_digest,
    ranges_of,
    retyped,
)
from pydist.checkpoint.state.padding import trained_padding
from pydist.copy.memory import as_array, as_bytes, identity
from pydist.core.errors import PydistError, some
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.kinds.traced import Holding, traced_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec, listed_model, stored_form
from pydist.integrations.peft.merging import with_adapters_merged
from pydist.shell.channel import Collective
from pydist.shell.packing import to_file, to_text
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.buffers import buffer_names
from pydist.weights.binding.expected import local_tensor
from pydist.weights.binding.modules import has_adapters, unwrapped

TOP = ""
"""The folder of the bundle that becomes the Hugging Face model."""


class Bundle(NamedTuple):
    """Sharded tensors that become one safetensors folder."""

    layout: Layout
    model: ModelSpec
    tensors: dict[str, Tensor]
    companions: AuxFiles = AuxFiles()
    masks: frozenset[str] = frozenset()
    """The local tensors that may be infinite."""
    weights: Weights | None = None
    """What the tensors were read from, for the review of the folder."""


class Collected(NamedTuple):
    listing: StateListing
    bundles: dict[str, Bundle]
    """By their folders."""
    files: dict[str, bytes]
    """The values that this rank is the first to have."""


def _learns_prompts(adapted: Any) -> bool:
    inner: Any = unwrapped(adapted)
    return any(config.is_prompt_learning for config in inner.peft_config.values())


def _replicated_buffers(placed: Placed) -> dict[str, Tensor]:
    """The buffers of which each replica has a whole one, such as BatchNorm's statistics."""
    found = placed.bound.found
    names = buffer_names(placed.weights, found)
    if not names:
        return {}
    dtensors = (tensor for tensor in placed.bound.given if isinstance(tensor, DTensor))
    sharded = {identity(local_tensor(tensor)) for tensor in dtensors}
    return {name: found[name] for name in sorted(names) if identity(found[name]) not in sharded}


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().flatten().contiguous()
    return zlib.crc32(as_array(as_bytes(flat)).data) if flat.numel() else 0


def _packed_whole(value: object, name: str) -> bytes:
    """The file of a value that has no place for DTensors."""
    data, sharded = to_file(value, name)
    if sharded:
        raise PydistError(
            f"{some(sharded)} is a DTensor that belongs to no parameter, so pydist cannot tell "
            "where to put it back; list it as an entry of its own"
        )
    return data


class _Collector:
    """Gathers a state's entries. Every public method is collective."""

    def __init__(self, channel: Collective) -> None:
        self._channel = channel
        self._packed: dict[str, tuple[str, bytes]] = {}
        """By topic, this rank's last file and its name."""
        self.bundles: dict[str, Bundle] = {}
        self.files: dict[str, bytes] = {}
        self.modules: dict[str, Placed] = {}
        self.padding: dict[str, dict[str, Tensor]] = {}

    def vote_file(self, ballot: Ballot, topic: str, data: bytes) -> None:
        """Tell the other ranks the name of this rank's file. `agreed_files` follows the ballot."""
        name = f"{hashlib.sha256(data).hexdigest()[:32]}.values"
        self._packed[topic] = name, data
        ballot.vote(topic, (self._channel.rank, name))

    def agreed_files(self, ballot: Ballot, topic: str) -> tuple[str, ...]:
        """Each rank's file, or the one that they share. The first rank to have one writes it."""
        files = [name for _, name in ballot.values(topic, tuple[int, str])]
        name, data = self._packed.pop(topic)
        if files.index(name) == self._channel.rank:
            self.files[name] = data
        return tuple(files[:1] if len(set(files)) == 1 else files)

    def _vote_details(self, ballot: Ballot, name: str, details: Mapping[str, Any]) -> None:
        ballot.vote("has details", bool(details))
        self.vote_file(ballot, "details", _packed_whole(details, name))

    def _agreed_details(self, ballot: Ballot) -> tuple[str, ...] | None:
        has_details = any(ballot.values("has details", bool))
        return self.agreed_files(ballot, "details") if has_details else None

    def _add(
        self, label: str | None, placed: Placed, bundle: Bundle, firsts: Mapping[str, int]
    ) -> str:
        """Returns the bundle's folder, which is the top one if it has no label."""
        folder = TOP
        if label is not None:
            tidy_label = re.sub(r"[^A-Za-z0-9_.]", "_", label)[:80]
            folder = f"{len(self.bundles)}-{tidy_label}"
        self.bundles[folder] = bundle
        padding = trained_padding(placed, bundle.layout, bundle.tensors, firsts)
        if padding:
            self.padding[folder] = padding
        return folder

    def _add_weights(self, label: str | None, placed: Placed) -> str:
        layout, bound, first_rank = placed.layout, placed.bound, placed.layout.ranks[0]
        # A peft model's tensors keep the names that they have, which transformers does not know.
        weights = bound.found if has_adapters(placed.weights) else placed.weights
        with placed.sharded.checking(self._channel, lambda: bound) as (ballot, _):
            if self._channel.rank == first_rank:
                ballot.vote("companions", companions_of(layout, weights, None))
        companions = ballot.tally("companions", AuxFiles)[first_rank]
        model = saved_model(layout, None, (), ())
        bundle = Bundle(layout, model, dict(bound.found), companions, masks_in(bound), weights)
        return self._add(label, placed, bundle, {})

    def _unequal_buffers(self, placed: Placed) -> dict[str, Tensor]:
        """This rank's buffers that differ from a replica's. The weights' files hold only one."""
        if self._channel.size == 1:
            return {}
        with self._channel.all_or_raise() as ballot:
            buffers = _replicated_buffers(placed)
            ballot.vote("buffers", {name: _checksum(buffer) for name, buffer in buffers.items()})
        everyone = ballot.values("buffers", dict[str, int])
        unequal = {}
        for name, buffer in buffers.items():
            if len({checksums[name] for checksums in everyone if name in checksums}) > 1:
                unequal[name] = buffer
        return unequal

    def module(self, placed: Placed, arrangement: str) -> Entry:
        name = placed.name
        self.modules[name] = placed
        is_top = name == MODEL and not has_adapters(placed.weights)
        folder = self._add_weights(None if is_top else name, placed)

        # A prompt cannot be merged. With no model at the top, nobody serves the base by mistake.
        if name == MODEL and not is_top and not _learns_prompts(placed.weights):
            with self._channel.all_or_raise():
                merged = with_adapters_merged(placed.weights)
            self._add_weights(None, place(self._channel, MODEL, merged, None, None))

        buffers = self._unequal_buffers(placed)
        with self._channel.all_or_raise() as ballot:
            self.vote_file(ballot, "values", _packed_whole(placed.extras(), name))
            details = {
                "buffers": buffers,
                "configs": placed.inner_configs(),
                "adapters": placed.adapter_settings(),
            }
            self._vote_details(ballot, name, {key: x for key, x in details.items() if x})
        return Entry(
            kind="module",
            values=self.agreed_files(ballot, "values"),
            details=self._agreed_details(ballot),
            tensors=folder or None,
            arrangement=arrangement,
        )

    def other(self, name: str, kind: Kind, given: object) -> Entry:
        """An object, a generator or a plain value."""
        with self._channel.all_or_raise() as ballot:
            access = access_to(given)
            value = access.get() if access else given
            data, sharded = to_file(value, name, has_owner=kind == "object")
            self.vote_file(ballot, "values", data)
            self._vote_details(
                ballot, name, loaders.details_of(given, value) if kind == "object" else {}
            )
            ballot.vote("has shards", bool(sharded))
        files, details = self.agreed_files(ballot, "values"), self._agreed_details(ballot)
        folder = None
        if any(ballot.values("has shards", bool)):
            folder = self._add_weights(name, place(self._channel, name, sharded, None, None))
        return Entry(kind=kind, values=files, details=details, tensors=folder)

    def _add_moment(self, label: str, placed: Placed, moment: Moment) -> str:
        channel, firsts = self._channel, firsts_of(moment)
        with channel.all_or_raise() as ballot:
            ballot.vote("dtypes", dtypes_of(moment))
            ballot.vote("is divided", bool(firsts))
        dtypes = dict(ChainMap(*ballot.values("dtypes", dict[str, str])))
        shapes = placed.layout.model.shapes
        headers = {name: (shapes[name], dtypes[name]) for name in shapes if name in dtypes}

        if any(ballot.values("is divided", bool)):
            with channel.all_or_raise():
                own_holding = [ranges_of(placed, moment)] if moment else []
            everyone = channel.gather(own_holding, list[Holding])
            holdings = {rank: holding[0] for rank, holding in enumerate(everyone) if holding}
            seats = {rank: seat for seat, rank in enumerate(holdings)}
            layout = traced_layout(stored_form(placed.layout.model), [*holdings.values()], seats)
        else:
            layout = retyped(placed.layout, dtypes)
        tensors = {located.name: local_tensor(tensor) for located, tensor in moment}
        return self._add(label, placed, Bundle(layout, listed_model(headers), tensors), firsts)

    def optimizer(self, name: str, optimizer: object) -> Entry:
        moments: dict[tuple[str, str], list[tuple[Located, Tensor]]] = {}
        with self._channel.all_or_raise() as ballot:
            slots = optimizers.slots_of(optimizer)
            exported = optimizers.export(optimizer, slots)
            all_located = list(locate_slots(name, slots, self.modules.values()))
            group_texts = {key: to_text(group, name) for key, group in exported.groups.items()}

            assignments: list[Assignment] = []
            for located in (located for located in all_located if located.slot.is_own):
                slot, module = located.slot, located.placed.name
                tensors, scalars = slot.split(exported.states[id(slot.stepped)], located.name)
                for key, tensor in tensors.items():
                    moments.setdefault((module, key), []).append((located, tensor))
                group_text = group_texts[id(slot.group)]
                scalars_text = to_text(dict(sorted(scalars.items())), located.name)
                for logical in located.logical:
                    assignments.append(Assignment(module, logical, group_text, scalars_text))
            ballot.vote("settings", settings_of(map(optimizers.algorithm_of, slots), assignments))
            ballot.vote("keys", sorted(moments))

            scalers = [scaler.state_dict() for scaler in optimizers.scalers_of(optimizer)]
            self.vote_file(ballot, "values", _packed_whole(scalers[:1], name))
            details: dict[str, Any] = {}
            if optimizers.torch_optimizer(optimizer) is not None:
                details["groups"] = list(exported.groups.values())
            if exported.extras:
                details |= {"extras": exported.extras, "order": order_digest(all_located)}
            self._vote_details(ballot, name, details)
        files, details_files = self.agreed_files(ballot, "values"), self._agreed_details(ballot)

        everyone = ballot.values("settings", Settings)
        algorithms = (algorithm for settings in everyone for algorithm in settings.algorithms)
        all_assignments = (each for settings in everyone for each in assignments_in(settings))
        merged_settings = settings_of(algorithms, all_assignments)

        folders: dict[str, dict[str, str]] = {}
        for module, key in sorted(set().union(*ballot.values("keys", list[tuple[str, str]]))):
            moment = moments.get((module, key), [])
            folder = self._add_moment(f"{name}.{module}.{key}", self.modules[module], moment)
            folders.setdefault(module, {})[key] = folder
        return Entry(
            kind="optimizer",
            values=files,
            details=details_files,
            moments=folders,
            settings=merged_settings,
        )


def collect(
    channel: Collective,
    state: Mapping[str, object],
    layout: Layouts | None,
    model: ModelSpec | None,
) -> Collected:
    """Collective. The arguments are those of `save_state`."""
    kinds = kinds_in(channel, state, layout)
    optimizers.gather_parameters(state[name] for name in kinds)
    module_names = [name for name, kind in kinds.items() if kind == "module"]
    modules = [place(channel, name, state[name], layout, model) for name in module_names]
    arrangements = arrangements_of(channel, modules)

    collector = _Collector(channel)
    entries = {}
    for placed in modules:
        entries[placed.name] = collector.module(placed, arrangements.by_module[placed.name])
    for name, kind in kinds.items():
        if kind == "optimizer":
            entries[name] = collector.optimizer(name, state[name])
        elif kind != "module":
            entries[name] = collector.other(name, kind, state[name])

    # The generators come last, since an object's `state_dict` may have drawn from them.
    with channel.all_or_raise() as ballot:
        tensors = (tensor for placed in modules for tensor in placed.bound.found.values())
        streams = generators.global_streams(generators.accelerators_of(tensors, may_start=False))
        collector.vote_file(ballot, "generators", _packed_whole(streams, "the generators"))
        collector.vote_file(ballot, "padding", _packed_whole(collector.padding, "the padding"))
    listing = StateListing(
        size=channel.size,
        arrangement=arrangements.whole,
        entries=entries,
        generators=collector.agreed_files(ballot, "generators"),
        padding=collector.agreed_files(ballot, "padding"),
    )
    return Collected(listing, collector.bundles, collector.files)
