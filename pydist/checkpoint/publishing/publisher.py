"""`Publisher`: one call after each step puts the trainer's weights where engines can fetch them."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Self

import torch
from torch import nn

from pydist._warnings import warn
from pydist.checkpoint.bad_steps import Flaw, flaws_in_weights, vote_on_flaws
from pydist.checkpoint.commit import homes_of, small_files
from pydist.checkpoint.companions import AuxFiles
from pydist.checkpoint.publishing.committer import (
    Committer,
    Whole,
    Written,
    checksums_of,
    write_files,
)
from pydist.checkpoint.publishing.share import Share
from pydist.checkpoint.readers.dispatch import holds_checkpoint
from pydist.checkpoint.readers.folder import INDEX, PathLike
from pydist.checkpoint.saving import describe_save
from pydist.checkpoint.storage.history import History, store_at
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.checkpoint.storage.pending import wait_before_reading
from pydist.checkpoint.waves import Waves, slices_in
from pydist.checkpoint.writing import MAX_FILE_BYTES
from pydist.copy import storage
from pydist.core.errors import PydistError, some
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.pace import STAGING_BYTES
from pydist.core.planning.summary import in_units
from pydist.core.values import as_int
from pydist.reshard.runner import Runner
from pydist.shell.channel import Collective, collective
from pydist.shell.groups import Group
from pydist.shell.timeouts import TIMEOUT, Timeout, as_timedelta
from pydist.weights.binding.binding import BoundTensors, Weights
from pydist.weights.sharded_model import ShardedModel

_MOST_WRITERS = 512


@dataclass(frozen=True)
class PublishReport:
    """What `Publisher.publish` did. All but `seconds` is the same on every rank.

    Attributes:
        nbytes: All that the ranks wrote.
        is_anchor: Whether the whole model was written, and not only a patch.
    """

    version: int
    nbytes: int
    is_anchor: bool
    seconds: float


class Publisher:
    """Publishes a trainer's weights as versions, most of them as small patches. Collective.

    `load_checkpoint`, `pydist convert` and `pydist follow` read them. On a place that has versions
    it reads the newest, and goes on from there. The ranks keep one copy of the model between them,
    in host memory.

    Args:
        place: A folder that all ranks see, or an object store's URL, such as `s3://bucket/run`.
        weights: As for `connect_engines`. A peft model's adapters are merged.
        model: As for `layout_of`.
        layout: That of `weights`, where `layout_of` cannot tell it.
        dtype: As for `save_checkpoint`. Give the engines' dtype, in which few values change.
        group: The trainer's ranks. By default the default process group.
        anchor_every: So many versions after an anchor, which has the whole model, comes the next.
        keep: How many of the newest versions to keep. By default none is ever deleted.
        grace: How long a version stays for its readers, once it is no longer kept.
        staging_bytes: The most that a rank holds beyond its part of that copy and of a patch.
        timeout: The longest wait for another rank, in seconds or as a timedelta.
        skip: Shell-style patterns of trained tensors that are not to be published.

    Attributes:
        version: The newest in the place, or None if it has none.

    Raises:
        PydistError: An argument is bad, or the place is out of reach or has another model.
        RankError: Another rank failed.

    Example:
        >>> with pydist.Publisher("run", module := torch.nn.Linear(64, 64)) as publisher:
        ...     [publisher.publish(version).is_anchor for version in (1, 2)]
        [True, False]
        >>> pydist.read_model("run", revision=2).shapes["bias"]
        (64,)
    """

    def __init__(
        self,
        place: PathLike,
        weights: Weights | Sequence[nn.Module] | None,
        *,
        model: ModelSpec | None = None,
        layout: Layout | None = None,
        dtype: str | torch.dtype | None = None,
        group: Group | None = None,
        anchor_every: int = 50,
        keep: int | None = None,
        grace: Timeout = timedelta(hours=1),
        staging_bytes: int = STAGING_BYTES,
        timeout: Timeout = TIMEOUT,
        skip: str | Iterable[str] = (),
    ) -> None:
        self._group = group
        self._timeout = as_timedelta(timeout)
        with collective(group, "Publisher", self._timeout) as channel:
            with channel.all_or_raise() as ballot:
                self._anchor_every = as_int(anchor_every, "anchor_every", least=1)
                self._staging_bytes = as_int(staging_bytes, "staging_bytes", least=1)
                keep = None if keep is None else as_int(keep, "keep", least=1)
                grace = as_timedelta(grace) if grace else timedelta(0)
                wait_before_reading(place)
                history = History(store := store_at(place, self._timeout))
                if channel.rank == 0 and holds_checkpoint(store):
                    raise PydistError(f"{place} holds a checkpoint; publish to a place of its own")
                self._store, self._committer = store, Committer(history, keep, grace)
                ballot.vote("the place", (store.name, history.numbers[-1:]))
                ballot.vote("the options", (anchor_every, staging_bytes))
            ballot.require_same("the place")
            ballot.require_same("the options")
            sharded = ShardedModel(
                channel,
                weights,
                layout=layout,
                model=model,
                skip=skip,
                merges_adapters=True,
                staging_bytes=self._staging_bytes,
            )
            self._model: ShardedModel | None = sharded
            with channel.all_or_raise():
                tensors = sharded.bind()
            saved, companions = describe_save(channel, sharded, tensors, dtype)
            self._lay_out(channel, history, sharded.layout, saved, companions)

    def _lay_out(
        self,
        channel: Collective,
        history: History,
        layout: Layout,
        model: ModelSpec,
        companions: AuxFiles,
    ) -> None:
        with channel.all_or_raise() as ballot:
            # The staging holds a load, what carries it here, its records, and the store's requests.
            waves = Waves(layout, model, _MOST_WRITERS, MAX_FILE_BYTES, self._staging_bytes // 4)
            self._waves = waves
            self._saved_model = model
            self._files = small_files(homes_of(waves.files), waves.total_bytes, companions, model)
            self._headers = {x: (shape, model.dtype_of(x)) for x, shape in model.shapes.items()}
            self._share: Share | None = Share(
                HostModel(history, self._headers), waves.shares.get(channel.rank, {})
            )
            if (patches := self._resume(history, self._share)) is None:
                ballot.vote("no base", True)
            if channel.rank == 0:
                self._store.require_exclusive_writes()
        self._patches = None if ballot.values("no base", bool) else patches
        """How many follow the last anchor. None if there is no base for another."""
        newest = self._committer.newest
        self.version = newest.version if newest else None
        self._syncs: dict[int, Runner | None] = {}

    def _resume(self, history: History, share: Share) -> int | None:
        if (newest := self._committer.newest) is None:
            return None
        theirs = self._headers
        try:
            first, *rest = history.from_anchor(newest)
            assert first.anchor is not None
            if (theirs := dict(first.anchor.tensors)) == self._headers:
                history.companions(first)
                share.start_from(newest)
                ours = checksums_of(self._files) | {INDEX: first.anchor.companions.get(INDEX)}
                return len(rest) if ours == dict(first.anchor.companions) else self._anchor_every
        except PydistError as error:
            warn(f"the next version will be an anchor, as the newest cannot be read: {error}")
            return None
        name, *_ = odd = sorted({x for x, _ in theirs.items() ^ self._headers.items()})
        raise PydistError(
            f"{self._store.name} holds a model that differs in {some(odd, 3)}: {name} is "
            f"{theirs.get(name, 'absent')} there, and {self._headers.get(name, 'absent')} here"
        )

    def _compare(self, channel: Collective, share: Share, source: BoundTensors) -> dict[str, Flaw]:
        """Bring this rank's tensors here, a load at a time, and note what has changed.

        Returns the flaws that they have.
        """
        flaws: dict[str, Flaw] = {}
        with channel.all_or_raise():
            buffer = storage.empty(self._waves.load_bytes, torch.uint8, "cpu")
        for number in range(len(self._waves)):
            with channel.all_or_raise():
                load = self._waves[number].get(channel.rank)
                values = slices_in(buffer, load) if load else {}
                if number not in self._syncs:
                    options = self._group, max(self._staging_bytes // 4, 1), self._timeout
                    self._syncs[number] = self._waves.runner(number, *options)
            if sync := self._syncs[number]:
                sync.run(partial(sync.bind, source, values))
                sync.free_staging()
            with channel.all_or_raise():
                found = share.take(load, values) if load else {}
                for name, flaw in found.items():
                    flaws[name] = max(flaw, flaws.get(name, Flaw.NONE))
        return flaws

    def _publish(self, channel: Collective, share: Share, version: int) -> tuple[int, bool]:
        with channel.all_or_raise() as ballot:
            ballot.vote("the version", as_int(version, "version", least=0))
            if channel.rank == 0 and (newest := self._committer.catch_up()):
                ballot.vote("newest", (newest.version, newest.anchor is not None))
        for made, is_anchor in ballot.values("newest", tuple[int, bool]):
            if made != self.version:  # The last publish seemed to fail, and did not.
                self._confirm(share, made, is_anchor)
        ballot.require_same("the version")
        model = self._model
        assert model is not None
        with model.checking(channel) as (ballot, source):
            if channel.rank == 0:
                ballot.vote("folder", self._committer.next_folder(version))
        (folder,) = ballot.values("folder", str)
        own_flaws = self._compare(channel, share, source)

        with channel.all_or_raise() as ballot:
            ballot.vote("patch bytes", (channel.rank, share.patch_bytes))
            vote_on_flaws(ballot, own_flaws)
        flaws = flaws_in_weights(channel, ballot, model.layout, self._saved_model, source)
        if flaws:
            worst = max(flaws.values())
            names = [name for name, flaw in flaws.items() if flaw is worst]
            raise PydistError(f"{some(names)} has {worst.words}, so nothing was published")

        patch_bytes = sum(nbytes for _, nbytes in ballot.values("patch bytes", tuple[int, int]))
        has_patch = self._patches is not None and 2 * patch_bytes <= self._waves.total_bytes
        is_anchor = not has_patch or (self._patches or 0) + 1 >= self._anchor_every
        with channel.all_or_raise() as ballot:
            files = share.anchor(len(self._waves.files)) if is_anchor else []
            ballot.vote("anchor", write_files(self._store, folder, files))
            files = share.patch(channel.rank) if has_patch else []
            ballot.vote("patch", write_files(self._store, folder, files))
        anchor, patch = (
            {name: x for its in ballot.values(kind, Written) for name, x in its.items()}
            for kind in ("anchor", "patch")
        )
        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                whole = Whole(self._headers, self._files, anchor) if is_anchor else None
                nbytes = self._committer.commit(
                    int(version), folder, whole, patch if has_patch else None
                )
                ballot.vote("bytes", nbytes)
        self._confirm(share, int(version), is_anchor)
        return ballot.values("bytes", int)[0], is_anchor

    def _confirm(self, share: Share, version: int, is_anchor: bool) -> None:
        share.confirm()
        self.version = version
        self._patches = 0 if is_anchor else (self._patches or 0) + 1

    def publish(self, version: int) -> PublishReport:
        """Publish the weights as they are now. Collective.

        Readers see all of a version or none of it. After an error, call this again or go on.

        Args:
            version: The same on all ranks, and above the newest.

        Raises:
            PydistError: The version or the weights are bad, as with a NaN or an infinity; the
                place cannot take them; or another publisher has written there.
            RankError: Another rank failed.

        Example:
            >>> pydist.Publisher("run", {"w": torch.ones(2)}).publish(7).version
            7
        """
        began = time.perf_counter()
        if (share := self._share) is None:
            raise PydistError("this Publisher is closed")
        try:
            with collective(self._group, "Publisher.publish", self._timeout) as channel:
                nbytes, is_anchor = self._publish(channel, share, version)
        except BaseException:
            self._close_syncs()  # One that has failed part-way runs no more.
            raise
        report = PublishReport(int(version), nbytes, is_anchor, time.perf_counter() - began)
        if channel.rank == 0:
            self._committer.prune()
            logging.getLogger("pydist").info(
                "published version %d in %s, as %s of %s, in %.3f s",
                *(version, self._store.name, "an anchor" if is_anchor else "a patch"),
                *(in_units(nbytes), report.seconds),
            )
        return report

    def _close_syncs(self) -> None:
        for sync in filter(None, self._syncs.values()):
            sync.close()
        self._syncs.clear()

    def close(self) -> None:
        """Free the copy of the model. Not collective."""
        self._close_syncs()
        self._share = self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
