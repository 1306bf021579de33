"""Fills an engine's workers from a published version, before the engine serves anything.

There is no trainer, and each worker reads the place by itself. The version must pass the proof that
a trainer's model would. Its tensors then go through the engine's own loader, a batch at a time.
Where the trace shows which rows of a tensor a worker keeps, only those are fetched. The other rows
are zeros that take no memory, and that the loader leaves behind.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.base import RowRanges
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.checkpoint.storage.lookup import open_storage
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import Reading, rows_read
from pydist.core.models.block_fp8 import CODE_DTYPE, BlockFp8
from pydist.core.models.function import allowed_names
from pydist.core.models.names import SkipPatterns
from pydist.core.models.spec import listed_model, scheme_of
from pydist.core.values import Frozen
from pydist.reshard.executor.unsharded import headers_of, shard_state_dict, with_float_scales
from pydist.serving.protocol.calibration import (
    CALIBRATION,
    ScaleLimit,
    require_fit,
    watched_weights,
)
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.published import PublishedModel, ReadFault, first_fault
from pydist.serving.worker.coverage import (
    ProofOptions,
    agree_on_tensors,
    prove_compressed,
    trace_workers,
    without,
)
from pydist.serving.worker.draft_receiver import DraftReceiver
from pydist.serving.worker.receiver import Calibrated, Receiver
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike

_logger = logging.getLogger("pydist")

_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


class StartOptions(Frozen):
    """Which published version an engine starts on. The fields are keys that its user writes."""

    place: str
    revision: Annotated[int, Field(strict=True)] | str | None = None
    skip: _Names = ()
    allow_different: _Names = ()
    newest: str | None = None
    """The folder of the version that was the newest as the server was launched. pydist sets it, so
    that all the server's engines start on that one."""

    def resolved(self) -> "StartOptions":
        """These options with the version chosen. One that the place lacks is refused."""
        history = VersionHistory(open_storage(self.place))
        if self.revision is not None:
            return self.model_copy(update={"revision": history.find(self.revision).folder})
        newest = history.before() or history.find(None)
        if newest.number != history.numbers[-1]:
            _logger.warning("the newest manifest in %s is damaged", history.store.name)
        return self.model_copy(update={"newest": newest.folder})


class WorkerModels(NamedTuple):
    """What one worker runs."""

    target: Receiver
    drafts: Sequence[DraftReceiver]
    draft_group: GroupLike
    """The workers that hold the drafts with this one."""


class _LoadPlan(NamedTuple):
    """What one worker reads of a version, and what it does with that before it loads it."""

    names: dict[str, str]
    """The logical name of each tensor that the loader gets, by its name in the store."""
    rows: RowRanges | None
    """The rows that this worker keeps. None if every tensor must be whole."""
    scheme: BlockFp8 | None
    limits: Sequence[ScaleLimit]


class FirstLoad:
    """One worker's part in starting on a published version. Each call is collective.

    Args:
        channel: All the workers that hold the model between them.
        options: They are `resolved`.
        is_float16: Whether the engine holds its weights in float16, which they must then fit.
    """

    def __init__(self, channel: Collective, options: StartOptions, *, is_float16: bool) -> None:
        self._channel = channel
        self._options = options
        self._is_float16 = is_float16
        self._allow_different = allowed_names(options.allow_different)
        with channel.all_or_raise() as ballot:
            self._history = VersionHistory(open_storage(options.place))
            if channel.rank == 0:
                ballot.vote("folder", self._history.find(options.revision or options.newest).folder)
        (self._first_choice,) = ballot.values("folder", str)

    def fill(self, models: WorkerModels) -> Manifest:
        """Load the chosen version, or if that is the newest and is damaged, the last good one."""
        folder = self._first_choice
        while True:
            fault = self._attempt(models, folder)
            if fault is None:
                return self._history.find(folder)

            with self._channel.all_or_refuse() as ballot:
                if self._channel.rank == 0:
                    number = fault.damaged_number
                    may_go_back = number is not None and self._options.revision is None
                    earlier = self._history.before(number) if may_go_back else None
                    if earlier is None:
                        raise PydistError(fault.text)
                    _logger.warning("%s; trying version %d", fault.text, earlier.version)
                    ballot.vote("folder", earlier.folder)
            (folder,) = ballot.values("folder", str)

    def _attempt(self, models: WorkerModels, folder: str) -> ReadFault | None:
        """Load one version. Returns why some worker could not read it."""
        channel = self._channel
        with channel.all_or_raise() as ballot:
            try:
                self._history.refresh()
                manifest = self._history.find(folder)
                published = PublishedModel.of(self._history, manifest)
            except PydistError as error:
                ballot.vote("fault", ReadFault.of(error))
        fault = first_fault(ballot.values("fault", ReadFault))
        if fault:
            return fault

        with channel.all_or_refuse():
            _refuse_other_forms(models.target, published)
        skipped = list(filter(SkipPatterns(self._options.skip).matches, published.model.shapes))
        plan = self._prove(channel, models.target, published, skipped)
        with channel.all_or_refuse() as ballot:
            faults = [self._load(models.target, published, manifest, plan)]
            for draft in models.drafts:
                faults.append(self._fill_draft(draft, models, published, manifest, skipped))
            if fault := first_fault(list(filter(None, faults))):
                ballot.vote("fault", fault)
        return first_fault(ballot.values("fault", ReadFault))

    def _fill_draft(
        self,
        draft: DraftReceiver,
        models: WorkerModels,
        published: PublishedModel,
        manifest: Manifest,
        skipped: list[str],
    ) -> ReadFault | None:
        """Give a draft the version's prediction layers, or else its own checkpoint."""
        offered = without(published.model, skipped)
        fault = None
        with collective(models.draft_group, self._channel.name) as channel:
            with channel.all_or_refuse(UnfitError) as ballot:
                ballot.vote("loaded", sorted(draft.offer(offered, is_apart=False)))
            unused = set(offered.shapes).difference(*ballot.values("loaded", list[str]))
            if len(unused) == len(offered.shapes):
                draft.restore()
            else:
                withheld = unused.union(skipped)
                draft.withhold(withheld)
                plan = self._prove(channel, draft, published, sorted(withheld))
                fault = self._load(draft, published, manifest, plan)
        draft.follow_target()
        return fault

    def _prove(
        self, channel: Collective, receiver: Receiver, published: PublishedModel, skipped: list[str]
    ) -> _LoadPlan:
        """Refuse a version that cannot be right for a model, and find what this worker reads."""
        whole = published.model
        with channel.all_or_refuse(UnfitError) as answers:
            offered = without(whole, skipped)
            configs = [whole.config_json] if whole.config_json else []
            if receiver.inspect(offered, configs, self._allow_different) or receiver.doubt:
                answers.vote("needs whole tensors", True)
            if receiver.compressed(offered):
                answers.vote("compresses", True)

        options = ProofOptions(allow_different=self._allow_different)
        model = agree_on_tensors(channel, receiver, whole, skipped, options)
        traced = None
        scheme = None
        if answers.values("compresses", bool):
            prove_compressed(channel, receiver, model, options)
        else:
            is_direct = not answers.values("needs whole tensors", bool)
            traced, scheme = trace_workers(channel, receiver, model, options, is_direct=is_direct)

        limits: Sequence[ScaleLimit] = ()
        if isinstance(receiver, Calibrated) and CALIBRATION not in self._allow_different:
            limits = receiver.limits()
        stored_names = {name: published.stored_names[name] for name in model.shapes}

        # A block's scale and a calibration's limit each depend on rows that the worker lacks.
        rows = None
        if traced is not None and scheme is None and not limits:
            moved = {name: stored_names[name] for name in traced.model.shapes}
            reading = Reading(traced.model, moved, [], widens_scales=False)
            computed = set(stored_names.values()) - set(moved.values())
            rows = dict.fromkeys(computed) | rows_read(traced, reading, channel.rank, None)
        names = {stored: name for name, stored in stored_names.items()}
        return _LoadPlan(names, rows, scheme, limits)

    def _load(
        self, receiver: Receiver, published: PublishedModel, manifest: Manifest, plan: _LoadPlan
    ) -> ReadFault | None:
        """Not collective. Pass every tensor to the loader, and return why one could not be read."""
        host_model = HostModel(self._history, published.headers)
        watched = watched_weights(plan.limits)
        watched_names = set[str]().union(*watched)
        largest: dict[str, float] = {}
        fault = None

        receiver.begin()
        for batch in host_model.batches(plan.names):
            # After a fault the loader still gets every tensor, as zeros, since an engine can only
            # begin another load once it has finished this one. None of that is ever served.
            if fault is None:
                try:
                    host_model.hold(_rows_of(batch, plan.rows), manifest)
                except PydistError as error:
                    fault = ReadFault.of(error)
                    host_model.hold({}, manifest)

            tensors = {plan.names[name]: host_model.tensor(name) for name in batch}
            for name in watched_names & tensors.keys():
                largest[name] = tensors[name].float().abs().max().item()
            if self._is_float16:
                _require_float16_to_fit(tensors)
            if plan.rows is None:
                # Such a loader may keep a tensor until it has all those of its layer.
                tensors = {
                    name: tensor.to(receiver.device, copy=True)
                    for name, tensor in _as_stored(tensors, plan.scheme).items()
                }
            receiver.load(tensors)
        receiver.finish([])

        if fault is None:
            magnitudes = {names: max(largest[name] for name in names) for names in watched}
            require_fit(plan.limits, magnitudes)
        return fault


def _rows_of(batch: Iterable[str], rows: RowRanges | None) -> RowRanges:
    if rows is None:
        return dict.fromkeys(batch)
    return {name: rows[name] for name in batch if name in rows}


def _refuse_other_forms(receiver: Receiver, published: PublishedModel) -> None:
    if published.adapter is not None:
        raise PydistError(
            "the version is a LoRA adapter; start the engine on the adapter's base, and run "
            "`pydist follow --adapter-name`"
        )
    if scheme_of(published.model) and not receiver.scheme():
        raise PydistError(
            "the version is in block FP8, and the engine is not; start it with a config that is"
        )


def _require_float16_to_fit(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        is_wider = tensor.dtype in (torch.bfloat16, torch.float32, torch.float64)
        if is_wider and (tensor.half().isinf() & tensor.isfinite()).any():
            raise PydistError(f"{name} overflows float16; start the engine with --dtype bfloat16")


def _as_stored(tensors: Mapping[str, Tensor], scheme: BlockFp8 | None) -> Mapping[str, Tensor]:
    """Whole tensors as a checkpoint in the engine's block FP8 would have them, if it is in that."""
    if scheme is None:
        return tensors
    chosen = [name for name in scheme.only or () if name in tensors]
    plain = {
        name: tensors[name] for name in chosen if dtype_name(tensors[name].dtype) != CODE_DTYPE
    }
    stored = with_float_scales(tensors)
    if plain:
        whole = TorchLayout(model=listed_model(headers_of(plain)))
        layout = whole.quantized(scheme.model_copy(update={"only": list(plain)}))
        stored |= shard_state_dict(plain, layout, 0)
    return stored
