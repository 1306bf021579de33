"""The published version that a follower's ranks hold in host memory, and how it moves on."""

import time
from itertools import pairwise
from typing import NamedTuple

from pydist.checkpoint.formats.versions import Manifest, number_of_folder
from pydist.checkpoint.storage.base import Storage
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import partition_balanced
from pydist.core.layouts.kinds.unsharded import spread_layout
from pydist.serving.published import PublishedModel, ReadFault, first_fault
from pydist.shell.collective import Collective

_RELIST_SECONDS = 30.0
"""How often the whole place is listed. Only that finds the versions after a lost manifest."""
_REST_FACTOR = 5
_LONGEST_REST_SECONDS = 300.0
"""To try a damaged version and go back may take a whole anchor, so a rest follows each try."""


class OwnTensors:
    """This rank's share of a published model. Each tensor is whole, and on one rank.

    Attributes:
        published: What the version holds.
        host_model: The memory that holds the tensors.
        layout: Which rank has which tensor.
        stored_names: The names of this rank's tensors in the store.
        weights: This rank's tensors, by their logical names.
    """

    def __init__(
        self, published: PublishedModel, host_model: HostModel, rank: int, size: int
    ) -> None:
        self.published = published
        self.host_model = host_model

        # Each rank takes consecutive tensors, with about the same number of bytes.
        name_pairs = list(published.stored_names.items())
        sizes = [len(host_model.data(stored)) for _, stored in name_pairs]
        bounds = partition_balanced(sizes, min(size, len(name_pairs)))
        shares = [dict(name_pairs[begin:end]) for begin, end in pairwise(bounds)]
        headers_by_rank = []
        for share in shares:
            headers_by_rank.append(
                {name: published.headers[stored] for name, stored in share.items()}
            )
        self.layout = spread_layout(published.model, headers_by_rank)

        own_share = shares[rank] if rank < len(shares) else {}
        self.stored_names = list(own_share.values())
        self.weights = {name: host_model.tensor(stored) for name, stored in own_share.items()}


class ReadCost(NamedTuple):
    """What it took all ranks to bring their tensors to a version."""

    nbytes: int
    seconds: float


class _Damage(NamedTuple):
    """Damage that keeps the wanted version out of reach."""

    fault: ReadFault
    number: int
    rest_until: float
    """By rank 0's monotonic clock."""


class HeldVersion:
    """Holds the newest version of a place, or if that is damaged, the last good one.

    Args:
        store: The place.
        revision: The one version to hold, in place of the newest.

    Attributes:
        manifest: The version that all ranks hold whole. None while they are between two.
        tensors: This rank's share. It is another object once the model or its config has changed.
        cost: What it took to read that version.

    Raises:
        PydistError: The place is out of reach, or has gone past `revision` without having it.
    """

    def __init__(self, store: Storage, revision: int | str | None) -> None:
        self._history = VersionHistory(store)
        self._revision = revision
        if revision is not None:
            self._history.require_possible(revision)
        self.manifest: Manifest | None = None
        self.tensors: OwnTensors | None = None
        self.cost = ReadCost(0, 0.0)
        self._described: Manifest | None = None
        """The last version whose model is known to be that of `tensors`."""
        self._last_held: str | None = None
        self._damage: _Damage | None = None
        self._listed_at = time.monotonic()

    def advance(self, channel: Collective) -> str | None:
        """Collective. Look at the place, and read any news. Returns what has gone wrong."""
        began = time.monotonic()
        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                try:
                    ballot.vote("wanted", self._look())
                except PydistError as error:
                    ballot.vote("fault", ReadFault.of(error))
        fault = first_fault(ballot.values("fault", ReadFault))
        for folder in ballot.values("wanted", str):
            if not folder and self._damage:
                return self._damage.fault.text
            fault = self._read(channel, folder)

        self._damage = None
        if fault is None:
            return None
        if self._revision is None:
            self._go_back(channel, fault)
        if fault.damaged_number is not None:
            now = time.monotonic()
            rest_seconds = min(_REST_FACTOR * (now - began), _LONGEST_REST_SECONDS)
            self._damage = _Damage(fault, fault.damaged_number, now + rest_seconds)
        return fault.text

    def is_later(self, weights_id: str) -> bool:
        """Whether an engine's weights are of a later version here, which it is to keep.

        It may have got that before the version was damaged, or have started on it just now.
        """
        number = number_of_folder(weights_id)
        held = self.manifest
        if self._revision is not None or held is None or number is None or number <= held.number:
            return False
        history = self._history
        try:
            history.refresh()
            manifest = history.get(number)
            if manifest is not None:
                return manifest.folder == weights_id
            # Its manifest is damaged or lost.
            return bool(history.store.files(weights_id))
        except PydistError:
            return True  # The store is away, so nothing says that the engine is wrong.

    def _look(self) -> str:
        """On rank 0. The folder of the wanted version, or "" if it is too soon to try it again."""
        history = self._history
        now = time.monotonic()
        if now - self._listed_at > _RELIST_SECONDS:
            history.relist()
            self._listed_at = time.monotonic()
        else:
            history.refresh()
        wanted = history.find(self._revision)

        damage = self._damage
        is_resting = damage is not None and now < damage.rest_until
        if damage and is_resting and not self._has_anchor_after(wanted, damage.number):
            return ""
        return wanted.folder

    def _has_anchor_after(self, wanted: Manifest, number: int) -> bool:
        try:
            return self._history.from_anchor(wanted)[0].number > number
        except DamagedVersionError:
            return False

    def _go_back(self, channel: Collective, fault: ReadFault) -> None:
        """Collective. Hold the last version before the damage, for any engine that restarts."""
        number = fault.damaged_number
        if number is None:
            # The store is away. Tensors that have not been touched yet need nothing from it.
            if self._last_held is not None:
                self._read(channel, self._last_held)
            return

        while number is not None:
            with channel.all_or_raise() as ballot:
                earlier = self._history.before(number) if channel.rank == 0 else None
                if earlier is not None:
                    ballot.vote("earlier", earlier.folder)
            number = None
            for folder in ballot.values("earlier", str):
                earlier_fault = self._read(channel, folder)
                number = earlier_fault.damaged_number if earlier_fault else None

    def _read(self, channel: Collective, folder: str) -> ReadFault | None:
        """Collective. Bring every rank's tensors to a version, or return why that has failed."""
        if self.manifest and self.manifest.folder == folder:
            return None
        began = time.monotonic()
        self.manifest = None
        with channel.all_or_raise() as ballot:
            try:
                manifest = self._find(folder)
                tensors = self._tensors_for(manifest, channel)
                read_before = tensors.host_model.read_bytes
                tensors.host_model.bring(tensors.stored_names, manifest)
                ballot.vote("bytes", (channel.rank, tensors.host_model.read_bytes - read_before))
            except PydistError as error:
                ballot.vote("fault", ReadFault.of(error))
        fault = first_fault(ballot.values("fault", ReadFault))
        if fault is None:
            if folder != self._last_held:
                nbytes = sum(nbytes for _, nbytes in ballot.values("bytes", tuple[int, int]))
                self.cost = ReadCost(nbytes, time.monotonic() - began)
            self.manifest = manifest
            self._last_held = folder
        return fault

    def _find(self, folder: str) -> Manifest:
        """The manifest that rank 0 has chosen. The other ranks look at the place only now."""
        history = self._history
        number = number_of_folder(folder)
        assert number is not None
        for look_again in (history.refresh, history.relist):
            manifest = history.get(number)
            if manifest is not None and manifest.folder == folder:
                return manifest
            look_again()
        return history.find(folder)

    def _tensors_for(self, manifest: Manifest, channel: Collective) -> OwnTensors:
        """The tensors that are held, or new ones if the version is of another config or model."""
        tensors = self.tensors
        described = self._described
        # Only an anchor can bring a change.
        if tensors is None or self._history.from_anchor(manifest, described)[0] is not described:
            published = PublishedModel.of(self._history, manifest)
            if tensors is None or tensors.published.headers != published.headers:
                host_model = HostModel(self._history, published.headers)
            else:
                host_model = tensors.host_model
            if tensors is None or tensors.published != published:
                tensors = OwnTensors(published, host_model, channel.rank, channel.size)
        self.tensors = tensors
        self._described = manifest
        return tensors
