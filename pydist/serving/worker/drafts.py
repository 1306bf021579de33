"""Keeps the engines' drafts current. Both sides of a connection run this same code.

In speculative decoding a small *draft* proposes tokens, and the *target*, which is the model that
is served, verifies them. A stale draft changes no output and raises no error. It only makes the
engine slow, so nobody would notice one.

Each of a draft's weights has one of three origins:

1. The trainer: its prediction layers, or the module that was given as `draft=`.
2. The target. An embedding or a head that the draft *shares* is written with the target. One that
   it keeps a *copy* of is filled from the trainer's, or from the target's.
3. The draft's *own checkpoint*, for all that the trainer does not have. That is read again when the
   weights have been lost, by a start on dummy weights or by a sleep.

A draft is a model like any other, with a loader and kernels of its own, and perhaps with another
quantisation than its target. So it gets an `EngineSync` of its own, on the target's connection.
That runs after the target's and within the same write, so both are committed together.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pydist._warnings import warn
from pydist.core.errors import PydistError, abbreviate
from pydist.core.job.messages import Ballot
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.prediction import prediction_tensors
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.report import ReshardReport, join_reports
from pydist.serving.protocol.commands import Invitation
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.worker.audit import Finding
from pydist.serving.worker.coverage import without
from pydist.serving.worker.draft_receiver import AbsentDraft, DraftReceiver
from pydist.serving.worker.receiver import Receiver
from pydist.serving.worker.source import TrainerModel
from pydist.serving.worker.sync import EngineSync
from pydist.shell.collective import Collective, collective
from pydist.shell.connection import Connection
from pydist.weights.binding.binding import BoundTensors

_OFTEN_SHARED = re.compile(r"(^|\.)(embed_tokens|lm_head)\.")
"""The layers for which an engine may use the target's, whatever a draft's files have."""


class _Offer(NamedTuple):
    """One of the trainer's models, and the tensors of it that the user skips."""

    model: ModelSpec
    skipped: Sequence[str]


class _DraftSync(NamedTuple):
    """The sync of one of the engines' drafts."""

    sync: EngineSync
    is_apart: bool
    """Whether it sends the trainer's `draft=`, and not tensors of the trainer's model."""


@contextmanager
def _naming_the_draft() -> Iterator[None]:
    """Make a refusal say that it is about the draft."""
    try:
        yield
    except UnfitError as error:
        raise UnfitError(f"as to its draft, {error}") from error


class DraftingSync(EngineSync):
    """An `EngineSync` that keeps the engines' drafts current too, if they have any."""

    def __init__(
        self,
        connection: Connection,
        invitation: Invitation,
        source: TrainerModel | None,
        receiver: Receiver | None,
        drafts: Sequence[DraftReceiver] = (),
    ) -> None:
        """Collective. A worker also gives the `drafts` that it runs."""
        self._draft_syncs: list[_DraftSync] = []
        super().__init__(connection, invitation, source, receiver)
        self._drafts = drafts
        self._untrained: list[DraftReceiver] = []
        """This worker's drafts that get nothing from the trainer."""
        try:
            self._connect_drafts(invitation)
        except BaseException:
            self.close()
            raise

    # Connecting

    def _connect_drafts(self, invitation: Invitation) -> None:
        """Collective. Make a sync for each draft that loads anything of the trainer's."""
        source = self._source
        with collective(self._connection, "connect_engines") as channel:
            with channel.all_or_raise() as ballot:
                if self._drafts:
                    kinds = tuple(draft.facts.is_prediction for draft in self._drafts)
                    ballot.vote("kinds", kinds)
                if source and source.draft and channel.rank == 0:
                    ballot.vote("apart", source.draft.model.layout.to_json())
                    ballot.vote("skipped", source.draft.model.skipped)
            kinds = max(ballot.values("kinds", tuple[bool, ...]), key=len, default=())
            apart = _model_apart(ballot)
            if apart and not kinds:
                with channel.all_or_refuse(UnfitError):
                    raise PydistError(
                        "it runs no draft model, so nothing would get draft=; start it with one, "
                        "or connect to it without draft="
                    )
        self._has_drafts = bool(kinds)

        for index, is_prediction in enumerate(kinds):
            # Of an engine that runs both kinds, the prediction layers stay those of the model.
            is_apart = all(kinds) or not is_prediction
            with _naming_the_draft():
                self._connect_draft(invitation, index, apart if is_apart else None)
        if not self._draft_syncs:
            self._warn_of_stale_prediction()

    def _connect_draft(self, invitation: Invitation, index: int, apart: _Offer | None) -> None:
        """Collective. Connect one draft, to a model that is trained `apart` or to the trainer's."""
        draft = self._drafts[index] if index < len(self._drafts) else None
        whole_model, skipped = apart or _Offer(self.trainer_model, self.skipped)
        model = without(whole_model, skipped)
        with collective(self._connection, "connect_engines") as channel:
            answers = _offer(channel, draft, model, is_apart=apart is not None)
        unused = set(model.shapes).difference(*answers.values("loaded", list[str]))
        if apart:
            # Any other tensor that is unused is a loss, which the sync refuses.
            unused = set(filter(_OFTEN_SHARED.search, unused))
        elif len(unused) == len(model.shapes):
            self._untrained += [draft] if draft else []
            return

        source = self._source
        if source:
            source = source.draft.model if source.draft and apart else source
            source = source.skipping(unused)
        receiver: Receiver | None = draft
        if draft:
            # A tensor that the user skips is withheld too, so the draft's checkpoint supplies it.
            draft.withhold(unused.union(skipped))
        elif self._receiver:
            scheme = next(iter(answers.values("scheme", BlockFp8)), None)
            receiver = AbsentDraft(self._receiver, scheme)
        sync = EngineSync(self._connection, invitation, source, receiver)
        self._draft_syncs.append(_DraftSync(sync, is_apart=apart is not None))

    def _warn_of_stale_prediction(self) -> None:
        """Warn of prediction layers that no draft has taken, though a draft is made of such."""
        for draft in self._drafts:
            sent = without(self.trainer_model, self.skipped)
            names = prediction_tensors(sent.shapes, draft.facts.prediction_numbers)
            if draft.facts.is_prediction and names:
                warn(
                    f"its draft loads none of {abbreviate(names, 3)}, so it will grow stale and "
                    f"slow; give them the names that they have in {draft.facts.path}",
                    RuntimeWarning,
                )

    # Updating

    def _tensors_for(self, part: _DraftSync, tensors: BoundTensors | None) -> BoundTensors | None:
        """What this rank sends to a draft, in the step in which the model has these tensors."""
        if part.is_apart and tensors and self._source and self._source.draft:
            return self._source.draft.tensors_beside(tensors)
        return tensors

    @property
    def is_settled(self) -> bool:
        return super().is_settled and all(part.sync.is_settled for part in self._draft_syncs)

    @property
    def takes_nccl(self) -> bool:
        return super().takes_nccl or any(part.sync.takes_nccl for part in self._draft_syncs)

    @property
    def writes_in_place(self) -> bool:
        drafts_do = all(part.sync.writes_in_place for part in self._draft_syncs)
        return super().writes_in_place and drafts_do and not self._untrained

    def prefetch(self, tensors: BoundTensors | None) -> Callable[[], None]:
        calls = [super().prefetch(tensors)]
        for part in self._draft_syncs:
            calls.append(part.sync.prefetch(self._tensors_for(part, tensors)))

        def take_in_patches() -> None:
            for call in calls:
                call()

        return take_in_patches

    def run(
        self, tensors: BoundTensors | None, verify: bool, *, has_slept: bool = False
    ) -> ReshardReport:
        report = super().run(tensors, verify, has_slept=has_slept)
        if not self._has_drafts:
            return report

        reports = [report]
        for part in self._draft_syncs:
            draft_tensors = self._tensors_for(part, tensors)
            reports.append(part.sync.run(draft_tensors, verify, has_slept=has_slept))
        with self._all_or_raise():
            for draft in self._untrained:
                draft.restore()
            for draft in self._drafts:
                draft.follow_target()
        return join_reports(reports)

    def compare(self, tensors: BoundTensors | None) -> list[Finding]:
        findings = super().compare(tensors)
        for part in self._draft_syncs:
            for finding in part.sync.compare(self._tensors_for(part, tensors)):
                findings.append(finding._replace(text=f"as to its draft, {finding.text}"))
        return findings

    def invalidate(self) -> None:
        super().invalidate()
        for part in self._draft_syncs:
            part.sync.invalidate()

    def close(self) -> None:
        for part in self._draft_syncs:
            part.sync.close_runners()
        super().close()


def _model_apart(ballot: Ballot) -> _Offer | None:
    """The trainer's `draft=`, if it has one."""
    layouts = ballot.values("apart", str)
    if not layouts:
        return None
    return _Offer(Layout.from_json(layouts[0]).model, ballot.values("skipped", list[str])[0])


def _offer(
    channel: Collective, draft: DraftReceiver | None, model: ModelSpec, *, is_apart: bool
) -> Ballot:
    """Collective. Each worker votes on which of the model's tensors its draft loads."""
    with channel.all_or_refuse(UnfitError) as answers:
        if draft:
            answers.vote("loaded", sorted(draft.offer(model, is_apart=is_apart)))
            if scheme := draft.scheme():
                answers.vote("scheme", scheme)
    return answers
