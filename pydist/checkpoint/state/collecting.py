"""The first half of a save: finds out what a training state consists of, and checks it.

Sharded tensors are sorted into `TensorFolder`s, each of which is later written like a checkpoint.
They are not read yet. Everything else is packed at once into small files of values, one for each
rank or one that all ranks share.

Each entry has a ballot of its own, because a user's `state_dict` may be collective. If two entries
shared one, a rank that raised in the first would leave the others waiting inside the second.
"""

import hashlib
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from pydist.checkpoint.formats.adapters import adapter_files
from pydist.checkpoint.formats.checkpoint import saved_model
from pydist.checkpoint.formats.training_state import (
    MODEL,
    TOP_FOLDER,
    EntryKind,
    ListedEntry,
    OptimizerSettings,
    StateListing,
)
from pydist.checkpoint.state.adapters import BASE, FrozenBase, frozen_base_of, without_base
from pydist.checkpoint.state.entries import generators, loaders, optimizers
from pydist.checkpoint.state.local_state import collect_local_state
from pydist.checkpoint.state.modules import ModuleEntry, gather_arrangements, take_module
from pydist.checkpoint.state.moments import (
    Moment,
    OptimizerEntry,
    divided_layout,
    divided_pieces,
    flat_offsets,
    moment_model,
    moment_tensors,
    undivided_layout,
)
from pydist.checkpoint.state.padding import ModuleTensors, trained_padding
from pydist.checkpoint.state.sorting import MomentFacts, sort_optimizer
from pydist.checkpoint.writers.aux_files import AuxFiles, aux_files_of
from pydist.checkpoint.writers.flaws import masks_in
from pydist.copy.memory import as_array, as_bytes, identity
from pydist.core.errors import PydistError, abbreviate
from pydist.core.job.messages import Ballot
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.layouts.layout import Layout
from pydist.core.models.adapter import LoraMode
from pydist.core.models.spec import ModelSpec
from pydist.integrations.peft.merging import with_adapters_merged
from pydist.integrations.torch.dtensor import local_tensor
from pydist.shell.collective import Collective
from pydist.shell.packing import pack_file, state_accessors
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import buffer_names, has_adapters
from pydist.weights.sharded_model import ShardedModel


class TensorFolder(NamedTuple):
    """Sharded tensors that become one safetensors folder: a module's weights, or one moment."""

    layout: Layout
    model: ModelSpec
    """The logical tensors that the files will hold."""
    tensors: dict[str, Tensor]
    aux_files: AuxFiles = AuxFiles()
    masks: frozenset[str] = frozenset()
    """The local tensors that may be infinite."""
    weights: Weights | None = None
    """What the tensors were read from, for the review of the folder that they are saved to."""


class CollectedState(NamedTuple):
    """All that this rank needs in order to write its part of a state."""

    listing: StateListing
    """It lacks only the digests of the tensor files."""
    folders: dict[str, TensorFolder]
    """By name, in the same order on all ranks."""
    value_files: dict[str, bytes]
    """The files of values that this rank is the first to have, by name."""
    adapter: TensorFolder | None = None
    """The model's LoRA as peft stores it. It is for other programs, and no load reads it."""


def _replicated_buffers(module: ModuleEntry) -> dict[str, Tensor]:
    """The buffers of which each replica has a whole one, such as BatchNorm's statistics."""
    tensors = module.bound.found
    names = buffer_names(module.weights, tensors)
    if not names:
        return {}
    dtensors = (tensor for tensor in module.bound.given if isinstance(tensor, DTensor))
    sharded = {identity(local_tensor(tensor)) for tensor in dtensors}
    return {name: tensors[name] for name in sorted(names) if identity(tensors[name]) not in sharded}


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().flatten().contiguous()
    return zlib.crc32(as_array(as_bytes(flat)).data) if flat.numel() else 0


def _pack_unsharded(value: object, name: str) -> bytes:
    """The file of a value in which a load could not put DTensors back."""
    data, sharded = pack_file(value, name)
    if sharded:
        raise PydistError(
            f"{abbreviate(sharded)} is a DTensor that belongs to no parameter, so pydist cannot "
            "tell where to put it back; list it as an entry of its own"
        )
    return data


class _ValueFileTable:
    """Decides which rank writes each file of values.

    A file is named after its digest, so ranks that have equal values name the same file. Each
    `vote` is made inside a ballot, and its `agreed` follows that ballot.

    Attributes:
        to_write: By name, the files that this rank is the first to have.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        # By topic, the name and the contents of the file that this rank has last voted for.
        self._voted: dict[str, tuple[str, bytes]] = {}
        self.to_write: dict[str, bytes] = {}

    def vote(self, ballot: Ballot, topic: str, data: bytes) -> None:
        """Tell the other ranks the name of this rank's file."""
        name = f"{hashlib.sha256(data).hexdigest()[:32]}.values"
        self._voted[topic] = (name, data)
        ballot.vote(topic, (self._rank, name))

    def agreed(self, ballot: Ballot, topic: str) -> tuple[str, ...]:
        """The name of each rank's file, or of the one file that they all share."""
        names = [name for _, name in ballot.values(topic, tuple[int, str])]
        own_name, data = self._voted.pop(topic)
        if names.index(own_name) == self._rank:
            self.to_write[own_name] = data
        if len(set(names)) == 1:
            return (own_name,)
        return tuple(names)

    def vote_details(self, ballot: Ballot, entry_name: str, details: Mapping[str, Any]) -> None:
        """As `vote`, for an entry's details. They get no files unless some rank has any."""
        ballot.vote("has details", bool(details))
        self.vote(ballot, "details", _pack_unsharded(details, entry_name))

    def agreed_details(self, ballot: Ballot) -> tuple[str, ...] | None:
        if not any(ballot.values("has details", bool)):
            return None
        return self.agreed(ballot, "details")


class _StateCollector:
    """Gathers a state's entries, one by one. Every public method is collective."""

    def __init__(
        self, channel: Collective, modules: Mapping[str, ModuleEntry], lora: LoraMode
    ) -> None:
        self._channel = channel
        self._lora = lora
        self._adapter: TensorFolder | None = None
        self._modules = modules
        self._arrangements = gather_arrangements(channel, modules.values())
        self._entries: dict[str, ListedEntry] = {}
        self._files = _ValueFileTable(channel.rank)
        self._folders: dict[str, TensorFolder] = {}
        self._padding_by_folder: dict[str, dict[str, Tensor]] = {}

    def add_module(self, module: ModuleEntry) -> None:
        name = module.name
        is_top = name == MODEL and not has_adapters(module.weights)
        base = None
        if self._lora == "adapter" and has_adapters(module.weights):
            base = frozen_base_of(self._channel, module)
        folder_name = self._add_weights(None if is_top else name, module, base)

        # For serving, a peft model also gets its adapter or its merged weights at the top. A prompt
        # cannot be merged, and with no model at the top nobody serves the base model by mistake.
        if name == MODEL and base is not None:
            self._adapter = self._adapter_of(module)
        elif name == MODEL and not is_top and not module.learns_prompts():
            with self._channel.all_or_raise():
                merged = with_adapters_merged(module.weights)
            self._add_weights(None, take_module(self._channel, MODEL, merged))

        buffers = self._unequal_buffers(module)
        with self._channel.all_or_raise() as ballot:
            self._files.vote(ballot, "values", _pack_unsharded(module.extras(), name))
            details = {
                "buffers": buffers,
                "configs": module.inner_configs(),
                "adapters": module.adapter_settings(),
                BASE: base and base.sample,
            }
            details = {key: value for key, value in details.items() if value}
            self._files.vote_details(ballot, name, details)
        self._entries[name] = ListedEntry(
            kind="module",
            values=self._files.agreed(ballot, "values"),
            details=self._files.agreed_details(ballot),
            tensors=None if is_top else folder_name,
            arrangement=self._arrangements.by_module[name],
        )

    def add_optimizer(self, name: str, optimizer: object) -> None:
        with self._channel.all_or_raise():
            entry = OptimizerEntry(name, optimizer, self._modules.values())
            reading = optimizers.read_optimizer(entry.unwrapped, entry.params)
        by_parameter = sort_optimizer(self._channel, entry, reading, self._modules)

        folder_names: dict[str, dict[str, str]] = {}
        blocks_folder = None
        if isinstance(by_parameter, str):
            local = collect_local_state(self._channel, entry, reading, reason=by_parameter)
            details = local.details
            settings = OptimizerSettings(algorithms=(), groups=(), scalars=(), parameters={})
            if local.layout is not None:
                blocks_folder = self._new_folder_name(name)
                folder = TensorFolder(local.layout, local.layout.model, local.blocks)
                self._folders[blocks_folder] = folder
        else:
            details = by_parameter.details
            settings = by_parameter.settings
            for facts in by_parameter.facts:
                moment = by_parameter.moments.get((facts.module, facts.key), [])
                folder_name = self._add_moment(name, facts, moment)
                folder_names.setdefault(facts.module, {})[facts.key] = folder_name

        with self._channel.all_or_raise() as ballot:
            scalers = optimizers.grad_scalers(entry.unwrapped.parts)
            scaler_states = [scaler.state_dict() for scaler in scalers[:1]]
            self._files.vote(ballot, "values", _pack_unsharded(scaler_states, name))
            self._files.vote_details(ballot, name, details)
        self._entries[name] = ListedEntry(
            kind="optimizer",
            values=self._files.agreed(ballot, "values"),
            details=self._files.agreed_details(ballot),
            tensors=blocks_folder,
            moments=folder_names,
            settings=settings,
        )

    def add_packed(self, name: str, kind: EntryKind, entry: object) -> None:
        """Add an object, a generator or a plain value. Any DTensors in it get a folder."""
        is_object = kind == "object"
        with self._channel.all_or_raise() as ballot:
            accessors = state_accessors(entry)
            value = entry if accessors is None else accessors.get()
            data, sharded = pack_file(value, name, has_owner=is_object)
            self._files.vote(ballot, "values", data)
            details = loaders.loader_details(entry, value) if is_object else {}
            self._files.vote_details(ballot, name, details)
            ballot.vote("has shards", bool(sharded))
        value_files = self._files.agreed(ballot, "values")
        details_files = self._files.agreed_details(ballot)

        folder_name = None
        if any(ballot.values("has shards", bool)):
            folder_name = self._add_weights(name, take_module(self._channel, name, sharded))
        self._entries[name] = ListedEntry(
            kind=kind, values=value_files, details=details_files, tensors=folder_name
        )

    def finish(self) -> CollectedState:
        """Add the padding and the global generators.

        The generators come last, since an object's `state_dict` may have drawn from them.
        """
        with self._channel.all_or_raise() as ballot:
            tensors: list[Tensor] = []
            for module in self._modules.values():
                tensors += module.bound.found.values()
            accelerators = generators.accelerators_of(tensors, may_start=False)
            streams = generators.global_streams(accelerators)
            self._files.vote(ballot, "generators", _pack_unsharded(streams, "the generators"))
            padding = _pack_unsharded(self._padding_by_folder, "the padding")
            self._files.vote(ballot, "padding", padding)
        listing = StateListing(
            size=self._channel.size,
            arrangement=self._arrangements.overall,
            entries=self._entries,
            generators=self._files.agreed(ballot, "generators"),
            padding=self._files.agreed(ballot, "padding"),
        )
        return CollectedState(listing, self._folders, self._files.to_write, self._adapter)

    def _new_folder_name(self, label: str) -> str:
        # The number keeps two names apart that are equal once they are fit for a file system.
        safe_label = re.sub(r"[^A-Za-z0-9_.]", "_", label)[:80]
        return f"{len(self._folders)}-{safe_label}"

    def _add_folder(
        self,
        label: str | None,
        module: ModuleEntry,
        folder: TensorFolder,
        offsets: Mapping[str, int],
    ) -> str:
        """Returns the folder's name, which is made from `label`. With none it is the top folder."""
        name = TOP_FOLDER if label is None else self._new_folder_name(label)
        self._folders[name] = folder

        padding = trained_padding(ModuleTensors(module, folder.layout, folder.tensors, offsets))
        if padding:
            self._padding_by_folder[name] = padding
        return name

    def _add_weights(
        self, label: str | None, module: ModuleEntry, base: FrozenBase | None = None
    ) -> str:
        """Collective. Check a module's tensors, and add all but those of `base` as a folder."""
        layout = module.layout
        bound = module.bound
        first_rank = layout.ranks[0]
        # A peft model's tensors keep the names that they have, which transformers does not know.
        weights = bound.found if has_adapters(module.weights) else module.weights
        with module.sharded.checking(self._channel, lambda: bound) as (ballot, _):
            if self._channel.rank == first_rank:
                ballot.vote("aux_files", aux_files_of(layout, weights, None))
        folder = TensorFolder(
            layout=layout,
            aux_files=ballot.tally("aux_files", AuxFiles)[first_rank],
            model=saved_model(layout, None, base.names if base else (), ()),
            tensors=without_base(module, base) if base else dict(bound.found),
            masks=masks_in(bound),
            weights=weights,
        )
        return self._add_folder(label, module, folder, {})

    def _adapter_of(self, module: ModuleEntry) -> TensorFolder:
        """Collective. A peft model's active LoRA, under peft's own names."""
        sharded = ShardedModel(self._channel, module.weights, lora="adapter")
        assert sharded.adapter is not None
        return TensorFolder(
            layout=sharded.layout,
            model=saved_model(sharded.layout, None, (), ()),
            tensors=dict(sharded.checked(self._channel).found),
            aux_files=AuxFiles.of(None, adapter_files(sharded.adapter)),
        )

    def _add_moment(self, optimizer_name: str, facts: MomentFacts, moment: Moment) -> str:
        """Add a moment as a folder. Collective if replicas divide it."""
        module = self._modules[facts.module]
        model = moment_model(module.layout, facts.dtypes)
        if facts.is_divided:
            with self._channel.all_or_raise() as ballot:
                if moment:
                    ballot.vote("pieces", (self._channel.rank, divided_pieces(module, moment)))
            layout = divided_layout(
                module, dict(ballot.values("pieces", tuple[int, ShardMetadata]))
            )
        else:
            layout = undivided_layout(module.layout, model)

        folder = TensorFolder(layout, model, moment_tensors(moment))
        label = f"{optimizer_name}.{facts.module}.{facts.key}"
        return self._add_folder(label, module, folder, flat_offsets(moment))

    def _unequal_buffers(self, module: ModuleEntry) -> dict[str, Tensor]:
        """Collective. This rank's buffers that differ from a replica's.

        The module's folder holds only one replica's, so these are saved among its details.
        """
        if self._channel.size == 1:
            return {}
        with self._channel.all_or_raise() as ballot:
            buffers = _replicated_buffers(module)
            ballot.vote("buffers", {name: _checksum(buffer) for name, buffer in buffers.items()})
        votes = ballot.values("buffers", dict[str, int])
        unequal = {}
        for name, buffer in buffers.items():
            distinct = {checksums[name] for checksums in votes if name in checksums}
            if len(distinct) > 1:
                unequal[name] = buffer
        return unequal


def collect_state(
    channel: Collective,
    state: Mapping[str, object],
    kinds: Mapping[str, EntryKind],
    modules: Mapping[str, ModuleEntry],
    lora: LoraMode,
) -> CollectedState:
    """Collective. Sort a state into folders and files, given its entries' kinds and its modules."""
    if lora == "adapter":
        with channel.all_or_raise():
            if not any(has_adapters(module.weights) for module in modules.values()):
                raise PydistError(
                    "lora='adapter' is for peft models, and none of the state's modules has an "
                    "adapter; pass what get_peft_model returns"
                )
    collector = _StateCollector(channel, modules, lora)
    for module in modules.values():
        collector.add_module(module)
    for name, kind in kinds.items():
        if kind == "optimizer":
            collector.add_optimizer(name, state[name])
        elif kind != "module":
            collector.add_packed(name, kind, state[name])
    return collector.finish()
