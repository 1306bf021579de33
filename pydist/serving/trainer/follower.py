"""`pydist follow`: a job that keeps engines at the newest version that a trainer has published.

The job holds the published model in host memory, spread over its ranks, and feeds the engines as a
trainer would. Each poll has three parts:

1. All ranks read what is new in the place (`held_version`).
2. Rank 0 asks every engine how it stands, and chooses those that are due (`polling`).
3. All ranks update those (`feed`).

An engine knows its weights by the name of their version's folder. So a follower that starts again,
or that meets an engine which has started on the version, sends nothing.

The job outlasts a store or an engine that is away. It ends only if it loses one of its own ranks,
or if none of its engines was ever fit for it.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.storage.base import Storage
from pydist.core.errors import PydistError, RankError
from pydist.serving.http import ApiKey
from pydist.serving.protocol.tenants import DEFAULT_ADAPTER_NAME
from pydist.serving.trainer.builtin import client_for
from pydist.serving.trainer.connect import connect_engines, default_address
from pydist.serving.trainer.driver import logger
from pydist.serving.trainer.engines import Engines
from pydist.serving.trainer.feed import Feed, FeedResult
from pydist.serving.trainer.held_version import HeldVersion, OwnTensors, ReadCost
from pydist.serving.trainer.options import UpdateOptions
from pydist.serving.trainer.polling import FleetWatch
from pydist.shell.collective import collective
from pydist.shell.stores import is_loopback
from pydist.weights.base_sums import StoredAdapter

_CALL_NAME = "pydist follow"
_THE_PLACE = ""
"""The key of the place's trouble, among those of the engines."""
_LONGEST_STATUS_WAIT = timedelta(seconds=30)
"""A request to a host that has vanished gets no answer, even once the host is back."""


@dataclass(frozen=True)
class FollowOptions:
    """What a follower is to do. All its ranks have the same.

    Attributes:
        revision: The one version to serve, in place of the newest.
        adapter_name: The name under which engines serve a published adapter.
        update: The options of each update, which have been `checked`.
        connecting: Further arguments for `connect_engines`.
    """

    revision: int | str | None = None
    adapter_name: str | None = None
    address: str | None = None
    timeout: timedelta = timedelta(minutes=10)
    api_key: ApiKey = field(default=None, repr=False)
    update: UpdateOptions = field(default_factory=UpdateOptions)
    connecting: Mapping[str, Any] = field(default_factory=dict)


class ServedVersion(NamedTuple):
    """The news that some engines now serve a version."""

    version: int
    updated: list[str]
    current: list[str]
    """The engines that had it already."""
    read: ReadCost
    """What it took to read the version. This is nothing if other engines have had it before."""
    metrics: Mapping[str, float]
    """Those of the update."""


class Follower:
    """Reads a version from a place, and gives it to the engines that lack it.

    Every call is collective, in the default process group.
    """

    def __init__(self, store: Storage, urls: Sequence[str], options: FollowOptions) -> None:
        self._place = store.name
        self._urls = urls
        self._options = options
        self._held = HeldVersion(store, options.revision)
        status_wait = min(options.timeout, _LONGEST_STATUS_WAIT)
        self._watch = FleetWatch(
            {url: client_for(url, options.api_key, status_wait) for url in urls}
        )
        self._engines: Engines | None = None
        self._connected_to: OwnTensors | None = None
        self._address: str | None = None
        self._last_served: str | None = None
        """The folder of the last version that any engine has served."""
        self._told: dict[str, str] = {}
        """The troubles of the last poll, which have been logged."""

    def step(self) -> ServedVersion | None:
        """Poll once. Returns the news, if there is any."""
        with collective(None, _CALL_NAME) as channel:
            place_trouble = self._held.advance(channel)
            manifest = self._held.manifest
            with channel.all_or_refuse() as ballot:
                adapter = self._adapter_name()
                if channel.rank == 0:
                    self._watch.look(adapter)
                    if manifest is not None:
                        ballot.vote("due", self._watch.due(manifest.folder, self._held.is_later))
        due = next(iter(ballot.values("due", list[str])), [])

        news = self._offer(manifest, due, is_first=channel.rank == 0) if manifest and due else None
        with collective(None, _CALL_NAME) as channel, channel.all_or_refuse():
            if channel.rank == 0:
                self._require_some_fit_engine()
                self._tell(place_trouble)
        return news

    def _adapter_name(self) -> str:
        """The name of the adapter that is followed, or "" for a whole model."""
        given = self._options.adapter_name
        tensors = self._held.tensors
        if tensors is None:
            return given or ""
        if tensors.published.adapter is not None:
            return given or DEFAULT_ADAPTER_NAME
        if given is not None:
            raise PydistError(
                f"{self._place} holds a whole model, which replaces the engines' base; leave "
                '--adapter-name out, or publish with lora="adapter"'
            )
        return ""

    def _address_for(self, urls: list[str]) -> str:
        """Where rank 0 listens for workers. An engine's host may have no address until it is up."""
        if self._options.address:
            return self._options.address
        if self._address and not is_loopback(self._address):
            return self._address
        with collective(None, _CALL_NAME) as channel, channel.all_or_raise() as ballot:
            if channel.rank == 0:
                ballot.vote("address", default_address(channel, urls))
        return ballot.values("address", str)[0]

    def _feed(self, urls: list[str]) -> Feed:
        """The feed of the tensors that are held. New ones are proven against the engines anew."""
        tensors = self._held.tensors
        assert tensors is not None
        address = self._address_for(urls)
        if self._engines is None or tensors is not self._connected_to or address != self._address:
            self.close()
            self._engines = self._connect(tensors, address)
            self._connected_to = tensors
            self._address = address
        return Feed(self._engines, self._watch.owner)

    def _connect(self, tensors: OwnTensors, address: str) -> Engines:
        options = self._options
        arguments = {"address": address, "api_key": options.api_key, "timeout": options.timeout}
        connecting: dict[str, Any] = {**arguments, **options.connecting}
        adapter = tensors.published.adapter
        if adapter is None:
            return connect_engines([], tensors.weights, layout=tensors.layout, **connecting)
        base_sums = tensors.published.base_sums
        factors = StoredAdapter(tensors.weights, adapter, base_sums) if tensors.weights else None
        name = self._adapter_name()
        return connect_engines([], factors, lora="adapter", adapter_name=name, **connecting)

    def _update(self, manifest: Manifest, urls: list[str]) -> FeedResult:
        update = self._options.update
        return self._feed(urls).update(
            urls,
            weights_id=manifest.folder,
            version=manifest.version,
            in_flight=update.in_flight,
            keep_kv_cache=update.keep_kv_cache,
            drain_timeout=update.drain_timeout,
            max_unavailable=update.max_unavailable,
        )

    def _offer(self, manifest: Manifest, due: list[str], *, is_first: bool) -> ServedVersion | None:
        """Update some engines. `is_first` says that this is rank 0, which keeps the watch."""
        try:
            result = self._update(manifest, due)
        except (PydistError, RankError) as error:
            # The version itself is refused. If a rank is lost instead, the next call says so.
            reason = f"version {manifest.version} is not served: {error}"
            for url in due if is_first else ():
                self._watch.rest(url, manifest.folder, reason, is_mistake=True)
            return None

        served = [url for url in due if url not in result.failures and url not in result.asleep]
        if is_first:
            self._watch.note_update(manifest.folder, served, result.failures)
        if not served:
            return None
        read = ReadCost(0, 0.0) if manifest.folder == self._last_served else self._held.cost
        self._last_served = manifest.folder
        current = [url for url in served if url not in result.updated]
        metrics = result.report.metrics()
        return ServedVersion(manifest.version, result.updated, current, read, metrics)

    def _require_some_fit_engine(self) -> None:
        """Engines that never were for this follower are a mistake in its command.

        Those that only a later version does not fit keep what they have, and may be restarted.
        """
        troubles = self._watch.troubles
        mistakes = [trouble.text for trouble in troubles.values() if trouble.is_mistake]
        if self._last_served is None and len(mistakes) == len(self._urls):
            raise PydistError("\n".join(dict.fromkeys(mistakes)))

    def _tell(self, place_trouble: str | None) -> None:
        """Log each trouble once, for as long as it lasts."""
        troubles = {url: trouble.text for url, trouble in self._watch.troubles.items()}
        if place_trouble:
            troubles[_THE_PLACE] = f"{place_trouble}; trying again"
        new_texts = [text for key, text in troubles.items() if self._told.get(key) != text]
        for text in dict.fromkeys(new_texts):
            logger.warning("%s", text)
        self._told = troubles

    def close(self) -> None:
        """Leave the engines. A later step would connect again."""
        engines = self._engines
        self._engines = None
        if engines:
            engines.close()


def following(follower: Follower, pause_seconds: float) -> Iterator[ServedVersion]:
    """Poll for ever, and yield the news whenever engines have come to serve a version."""
    with closing(follower):
        while True:
            news = follower.step()
            if news is None:
                time.sleep(pause_seconds)
            else:
                yield news
