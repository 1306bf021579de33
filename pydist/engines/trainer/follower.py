"""Holds a published model, spread over its ranks, and feeds engines as a trainer would."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise

from torch import Tensor

from pydist.core.errors import PydistError, RankError
from pydist.core.formats.versions import Manifest
from pydist.core.geometry.partition import partition_balanced
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import read_as, spread_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.serving.orders import InFlight
from pydist.engines.trainer.engines import Engines
from pydist.engines.trainer.waiting import logger
from pydist.shell.checkpoints.published import Published
from pydist.shell.checkpoints.reading import model_in
from pydist.shell.group.channel import collective
from pydist.shell.stores.history import History
from pydist.shell.stores.local_copy import LocalCopy
from pydist.shell.stores.store import Store

_STEP = "pydist follow"
_LONGEST_PAUSE_SECONDS = 10.0


class _OwnTensors:
    """This rank's tensors, each of them whole."""

    def __init__(self, history: History, manifest: Manifest, rank: int, size: int) -> None:
        contents = Published.of(history, manifest)
        self.copy = LocalCopy(history, headers := contents.headers or {})
        whole = TorchLayout(model=model_in(contents, history.store.name))
        scheme = scheme_in(contents.config or {})
        reading = read_as(whole, headers, None, prefer_live=False, scheme=scheme)
        names = list(reading.names.items())
        sizes = [len(self.copy.data(stored)) for _, stored in names]
        bounds = partition_balanced(sizes, min(size, len(names)))
        shares = [dict(names[begin:end]) for begin, end in pairwise(bounds)]
        tables = [{name: headers[stored] for name, stored in its.items()} for its in shares]
        self.layout = spread_layout(reading.model, tables)
        own = shares[rank] if rank < len(shares) else {}
        self.stored = list(own.values())
        self.weights = {name: self.copy.tensor(stored) for name, stored in own.items()}


class Follower:
    """Every call is collective. Only the loss of one of its own ranks is raised."""

    def __init__(
        self,
        store: Store,
        connect: Callable[[dict[str, Tensor], Layout], Engines],
        in_flight: InFlight,
    ) -> None:
        self._history, self._connect, self._in_flight = History(store), connect, in_flight
        self._held: _OwnTensors | None = None
        self._engines: Engines | None = None
        self._manifest: Manifest | None = None
        """What all ranks hold. None while they are between two versions."""
        self._is_sent = False

    def _read(self) -> None:
        with collective(None, _STEP) as channel:
            with channel.together() as ballot:
                if channel.rank == 0:
                    self._history.refresh()
                    newest = self._history.find(None)
                    ballot.vote("newest", (newest.number, newest.folder))
            ((number, folder),) = ballot.values("newest", tuple[int, str])
            if self._manifest and self._manifest.folder == folder:
                return
            self._manifest, self._is_sent = None, False
            with channel.together():
                self._history.refresh()
                if (newest := self._history[number]).folder != folder:
                    raise PydistError(f"{self._history.store.name} differs between the ranks")
                self._held = self._held or _OwnTensors(
                    self._history, newest, channel.rank, channel.size
                )
                self._held.copy.bring(self._held.stored, newest)
        self._manifest = newest

    def _feed(self, held: _OwnTensors, version: Manifest) -> bool:
        """Returns whether any engine needed it, as one does after a restart."""
        self._engines = self._engines or self._connect(held.weights, held.layout)
        states = {x.state for x in self._engines.status().values()} if self._is_sent else {"stale"}
        if not states & {"stale", "torn"}:
            return False
        try:
            self._engines.update(version=version.version, in_flight=self._in_flight)
        except RankError:
            self._is_sent = True  # To the others, which one that is away must not keep pausing.
            raise
        self._is_sent = True
        return True

    def step(self) -> int | str | None:
        """The version that the engines were given, or what went wrong, or None for no news."""
        trouble = ""
        try:
            self._read()
        except (PydistError, RankError) as error:
            trouble = str(error)
        try:
            if self._held and self._manifest and self._feed(self._held, self._manifest):
                return self._manifest.version
        except (PydistError, RankError) as error:
            # Nothing mends engines that are not for pydist, or not for this model.
            if self._engines is None and isinstance(error, PydistError):
                raise
            trouble = str(error)
        with collective(None, _STEP) as channel:
            return next(filter(None, channel.gather(trouble, str)), None)

    def close(self) -> None:
        if self._engines:
            self._engines.close()


def following(follower: Follower, pause_seconds: float) -> Iterator[int]:
    """Yields each version once the engines serve it. Trouble is logged, and it tries again."""
    told, pause = None, pause_seconds
    with closing(follower):
        while True:
            if isinstance(news := follower.step(), int):
                yield news
            if isinstance(news, str) and news == told:
                pause = min(2 * pause, max(_LONGEST_PAUSE_SECONDS, pause_seconds))
            else:
                told, pause = news if isinstance(news, str) else None, pause_seconds
                if told:
                    logger.warning("%s; trying again", told)
            time.sleep(pause)
