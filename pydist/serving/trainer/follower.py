"""`pydist follow`: a job that keeps engines at the newest version that a trainer has published.

The job holds the published model in host memory, spread over its ranks, and feeds the engines as a
trainer would. It outlasts a store or an engine that is away, and tries again.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise

from torch import Tensor

from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.published import PublishedReader
from pydist.checkpoint.readers.reading import model_in
from pydist.checkpoint.storage.base import Storage
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.core.errors import PydistError, RankError
from pydist.core.geometry.partition import partition_balanced
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import Headers, read_as, spread_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.spec import ModelSpec, listed_model
from pydist.serving.protocol.commands import InFlight
from pydist.serving.trainer.driver import logger
from pydist.serving.trainer.engines import Engines
from pydist.shell.collective import Collective, collective

_CALL_NAME = "pydist follow"
_LONGEST_PAUSE_SECONDS = 10.0


def _published_model(
    published: PublishedReader, headers: Headers
) -> tuple[ModelSpec, dict[str, str]]:
    """The model of a published version, and the stored name of each of its logical tensors."""
    whole = TorchLayout(model=model_in(published, published.history.store.name))
    scheme = scheme_in(published.config or {})
    reading = read_as(whole, headers, None, prefer_live=False, scheme=scheme)
    model = reading.model
    stored_names = dict(reading.names)

    # A tensor that the config does not call for, such as a value head, is offered with the rest,
    # so that connecting decides whether an engine may go without it.
    strays = sorted(headers.keys() - stored_names.values() - model.tied.keys())
    if strays:
        tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
        tensors |= {name: headers[name] for name in strays}
        listed = listed_model(tensors, model.tied)
        model = listed.model_copy(update={"config_json": model.config_json})
        stored_names |= {name: name for name in strays}
    return model, stored_names


class _OwnTensors:
    """This rank's share of a published model. Each tensor is whole, and on one rank.

    Attributes:
        config: The version's config.
        host_model: The memory that holds the tensors.
        layout: Which rank has which tensor.
        stored_names: The names of this rank's tensors in the store.
        weights: This rank's tensors, by their logical names.
    """

    def __init__(
        self, published: PublishedReader, host_model: HostModel, rank: int, size: int
    ) -> None:
        self.config = published.config
        self.host_model = host_model
        headers = published.headers or {}
        model, stored_names = _published_model(published, headers)

        # Each rank takes consecutive tensors, with about the same number of bytes.
        name_pairs = list(stored_names.items())
        sizes = [len(host_model.data(stored)) for _, stored in name_pairs]
        bounds = partition_balanced(sizes, min(size, len(name_pairs)))
        shares = [dict(name_pairs[begin:end]) for begin, end in pairwise(bounds)]
        headers_by_rank = []
        for share in shares:
            headers_by_rank.append({name: headers[stored] for name, stored in share.items()})
        self.layout = spread_layout(model, headers_by_rank)

        own_share = shares[rank] if rank < len(shares) else {}
        self.stored_names = list(own_share.values())
        self.weights = {name: host_model.tensor(stored) for name, stored in own_share.items()}


class Follower:
    """Reads the newest version in a store, and gives it to the engines that lack it.

    Every call is collective. Once it has connected, only the loss of one of its own ranks is
    raised. `connect` is `connect_engines` for some weights and their layout.
    """

    def __init__(
        self,
        store: Storage,
        connect: Callable[[dict[str, Tensor], Layout], Engines],
        in_flight: InFlight,
    ) -> None:
        self._history = VersionHistory(store)
        self._connect = connect
        self._in_flight = in_flight
        self._held: _OwnTensors | None = None
        self._engines: Engines | None = None
        self._manifest: Manifest | None = None
        """The version that all ranks hold. None while they are between two versions."""
        self._is_sent = False
        """Whether an update with that version has been tried."""
        self._anchor: str | None = None
        """The folder of the last anchor whose config and tensors `_held` is known to have."""
        self._is_renewed = False
        """Whether `_held` has been replaced since the engines were connected to it."""
        self._has_connected = False

    def _tensors_for(self, manifest: Manifest, channel: Collective) -> _OwnTensors:
        """The tensors that are held, or new ones if the version is of another config or model."""
        held = self._held
        anchor = self._history.from_anchor(manifest)[0].folder
        if held and anchor == self._anchor:
            return held

        published = PublishedReader.of(self._history, manifest)
        headers = published.headers or {}
        if held is None or held.host_model.headers != headers:
            host_model = HostModel(self._history, headers)
        else:
            host_model = held.host_model
        if held is None or host_model is not held.host_model or held.config != published.config:
            held = _OwnTensors(published, host_model, channel.rank, channel.size)
            self._is_renewed = True
        self._held = held
        self._anchor = anchor
        return held

    def _read_newest(self) -> None:
        """Bring this rank's tensors to the newest version that rank 0 sees."""
        with collective(None, _CALL_NAME) as channel:
            with channel.all_or_raise() as ballot:
                if channel.rank == 0:
                    self._history.refresh()
                    newest = self._history.find(None)
                    ballot.vote("newest", (newest.number, newest.folder))
            ((number, folder),) = ballot.values("newest", tuple[int, str])
            if self._manifest and self._manifest.folder == folder:
                return
            self._manifest = None
            self._is_sent = False
            with channel.all_or_raise() as ballot:
                self._history.refresh()
                newest = self._history[number]
                if newest.folder != folder:
                    raise PydistError(f"{self._history.store.name} differs between the ranks")
                held = self._tensors_for(newest, channel)
                held.host_model.bring(held.stored_names, newest)
                ballot.vote("renewed", self._is_renewed)
        if any(ballot.values("renewed", bool)):
            # Connecting again checks the engines against the new config.
            self.close()
            self._is_renewed = False
        self._manifest = newest

    def _feed(self, held: _OwnTensors, version: Manifest) -> bool:
        """Update the engines if any lacks the version, as after a restart. Returns whether so."""
        self._engines = self._engines or self._connect(held.weights, held.layout)
        self._has_connected = True
        if self._is_sent:
            states = {status.state for status in self._engines.status().values()}
            if states.isdisjoint({"stale", "torn"}):
                return False
        try:
            self._engines.update(version=version.version, in_flight=self._in_flight)
        except RankError:
            # The other engines have it, and must not be paused again while one is away.
            self._is_sent = True
            raise
        self._is_sent = True
        return True

    def step(self) -> int | str | None:
        """Poll once. Returns the version that was sent, or what went wrong, or None for no news."""
        trouble = ""
        try:
            self._read_newest()
        except (PydistError, RankError) as error:
            trouble = str(error)
        try:
            if self._held and self._manifest and self._feed(self._held, self._manifest):
                return self._manifest.version
        except (PydistError, RankError) as error:
            # Engines that never were for this model are a mistake in the command. Those that a
            # later version does not fit keep what they have, and may be restarted to fit it.
            if not self._has_connected and isinstance(error, PydistError):
                raise
            trouble = str(error)
        with collective(None, _CALL_NAME) as channel:
            return next(filter(None, channel.gather(trouble, str)), None)

    def close(self) -> None:
        """Leave the engines. A later step would connect again."""
        engines = self._engines
        self._engines = None
        if engines:
            engines.close()


def following(follower: Follower, pause_seconds: float) -> Iterator[int]:
    """Poll for ever, and yield each version once the engines serve it.

    Trouble is logged once. While the same trouble lasts, the polls get further apart.
    """
    last_trouble = None
    pause = pause_seconds
    with closing(follower):
        while True:
            news = follower.step()
            if isinstance(news, int):
                yield news
            trouble = news if isinstance(news, str) else None
            if trouble is not None and trouble == last_trouble:
                pause = min(2 * pause, max(_LONGEST_PAUSE_SECONDS, pause_seconds))
            else:
                pause = pause_seconds
                if trouble:
                    logger.warning("%s; trying again", trouble)
            last_trouble = trouble
            time.sleep(pause)
