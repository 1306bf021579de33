"""Holds a published model, spread over its ranks, and feeds engines as a trainer would."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise

from torch import Tensor

from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.published import Published
from pydist.checkpoint.readers.reading import model_in
from pydist.checkpoint.storage.history import History
from pydist.checkpoint.storage.local_copy import HostModel
from pydist.checkpoint.storage.store import Storage
from pydist.core.errors import PydistError, RankError
from pydist.core.geometry.partition import partition_balanced
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import read_as, spread_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.spec import listed_model
from pydist.serving.protocol.commands import InFlight
from pydist.serving.trainer.engines import Engines
from pydist.serving.trainer.waiting import logger
from pydist.shell.channel import Collective, collective

_STEP = "pydist follow"
_LONGEST_PAUSE_SECONDS = 10.0


class _OwnTensors:
    """This rank's tensors, each of them whole, and the model that they are of."""

    def __init__(self, contents: Published, copy: HostModel, rank: int, size: int) -> None:
        self.config = contents.config
        self.copy = copy
        headers = contents.headers or {}
        whole = TorchLayout(model=model_in(contents, contents.history.store.name))
        scheme = scheme_in(contents.config or {})
        reading = read_as(whole, headers, None, prefer_live=False, scheme=scheme)
        model, stored_names = reading.model, dict(reading.names)

        # A tensor that the config does not call for, such as a value head, is offered with the
        # rest, so that connecting decides whether an engine may go without it.
        strays = sorted(headers.keys() - stored_names.values() - model.tied.keys())
        if strays:
            tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
            tensors |= {name: headers[name] for name in strays}
            listed = listed_model(tensors, model.tied)
            model = listed.model_copy(update={"config_json": model.config_json})
            stored_names |= {name: name for name in strays}

        # Each rank takes a run of the tensors, and the runs have about the same bytes.
        names = list(stored_names.items())
        sizes = [len(copy.data(stored)) for _, stored in names]
        bounds = partition_balanced(sizes, min(size, len(names)))
        shares = [dict(names[begin:end]) for begin, end in pairwise(bounds)]
        tables = [{name: headers[stored] for name, stored in share.items()} for share in shares]
        self.layout = spread_layout(model, tables)
        own = shares[rank] if rank < len(shares) else {}
        self.stored = list(own.values())
        self.weights = {name: copy.tensor(stored) for name, stored in own.items()}


class Follower:
    """Every call is collective. Only the loss of one of its own ranks is raised."""

    def __init__(
        self,
        store: Storage,
        connect: Callable[[dict[str, Tensor], Layout], Engines],
        in_flight: InFlight,
    ) -> None:
        self._history, self._connect, self._in_flight = History(store), connect, in_flight
        self._held: _OwnTensors | None = None
        self._engines: Engines | None = None
        self._manifest: Manifest | None = None
        """What all ranks hold. None while they are between two versions."""
        self._is_sent = False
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

        contents = Published.of(self._history, manifest)
        headers = contents.headers or {}
        if held is None or held.copy.headers != headers:
            copy = HostModel(self._history, headers)
        else:
            copy = held.copy
        if held is None or copy is not held.copy or held.config != contents.config:
            held = _OwnTensors(contents, copy, channel.rank, channel.size)
            self._is_renewed = True
        self._held, self._anchor = held, anchor
        return held

    def _read(self) -> None:
        with collective(None, _STEP) as channel:
            with channel.all_or_raise() as ballot:
                if channel.rank == 0:
                    self._history.refresh()
                    newest = self._history.find(None)
                    ballot.vote("newest", (newest.number, newest.folder))
            ((number, folder),) = ballot.values("newest", tuple[int, str])
            if self._manifest and self._manifest.folder == folder:
                return
            self._manifest, self._is_sent = None, False
            with channel.all_or_raise() as ballot:
                self._history.refresh()
                newest = self._history[number]
                if newest.folder != folder:
                    raise PydistError(f"{self._history.store.name} differs between the ranks")
                held = self._tensors_for(newest, channel)
                held.copy.bring(held.stored, newest)
                ballot.vote("renewed", self._is_renewed)
        if any(ballot.values("renewed", bool)):
            # Connecting again holds the engines against the new config.
            self.close()
            self._is_renewed = False
        self._manifest = newest

    def _feed(self, held: _OwnTensors, version: Manifest) -> bool:
        """Returns whether any engine needed it, as one does after a restart."""
        self._engines = self._engines or self._connect(held.weights, held.layout)
        self._has_connected = True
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
            # Engines that never were for this model are a mistake in the command. Those that a
            # later version does not fit keep what they have, and may be restarted to fit it.
            if not self._has_connected and isinstance(error, PydistError):
                raise
            trouble = str(error)
        with collective(None, _STEP) as channel:
            return next(filter(None, channel.gather(trouble, str)), None)

    def close(self) -> None:
        """Leave the engines. A later step would connect again."""
        engines, self._engines = self._engines, None
        if engines:
            engines.close()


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
