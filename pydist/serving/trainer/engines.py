"""`Engines`: one call after each training step brings every engine to the trainer's weights."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self, get_args

from pydist._warnings import warn
from pydist.core.errors import PydistError, RankError, abbreviate
from pydist.core.planning.report import ReshardReport, join_reports
from pydist.core.planning.summary import in_units
from pydist.reshard.started import (
    Work,
    await_end,
    gpus_of,
    in_background,
    require_waited,
    wait_if_forgotten,
)
from pydist.serving.http import ApiKey
from pydist.serving.protocol.commands import Command, InFlight, WeightVersion, checked_version
from pydist.serving.protocol.coordinator import ConnectFailure, UpdateFailure
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.trainer.builtin import Engine, client_for, listed_engines
from pydist.serving.trainer.driver import PHASES, CallRecord, Driver, logger, logging_long_waits
from pydist.serving.trainer.reports import EngineStatus, UpdateReport
from pydist.shell.background import capture
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.weights.binding.binding import BoundTensors, lease
from pydist.weights.binding.lease import Lease
from pydist.weights.sharded_model import ShardedModel


class _UpdateOptions(NamedTuple):
    """The arguments of `update` and `start`, as the user gave them."""

    version: WeightVersion
    in_flight: InFlight
    verify: bool


class _UpdateTotals(NamedTuple):
    """An update's figures for the whole trainer."""

    sent_bytes: int
    wire_bytes: int
    changed_bytes: float
    paused_seconds: float


class Engines:
    """Live engines that follow a trainer. Get one from `connect_engines`."""

    def __init__(
        self,
        driver: Driver,
        group: GroupLike | None,
        model: ShardedModel,
        api_key: ApiKey,
    ) -> None:
        self._driver: Driver | None = driver
        self._model: ShardedModel | None = model
        self._group = group
        self._api_key = api_key
        self._names: dict[Engine, str] = {}
        """The coordinator's name for each engine. Two URLs of one server have the same name."""
        self._warned: set[str] = set()
        self._started: Work[UpdateReport] | None = None

    def _require_ready(self) -> Driver:
        """The driver, unless these Engines are closed, or a start has not been waited for."""
        require_waited(self._started)
        if self._driver is None:
            raise PydistError("these Engines are closed")
        return self._driver

    @contextmanager
    def _collective_call(
        self, driver: Driver, name: str
    ) -> Iterator[tuple[Collective, CallRecord]]:
        """One collective call. Its warnings are given at its end, since a filter may raise them."""
        record = CallRecord()
        try:
            with collective(self._group, name, driver.options.timeout) as channel:
                yield channel, record
        except RankError as error:
            # The trainer has lost a rank, so no engine could be asked how far the write had got.
            if record.has_written:
                error.destination = "partial"
            raise

        for group, reason in driver.coordinator.unjoinable.items():
            message = f"{abbreviate(group)} each get their own copy of the weights: {reason}"
            record.warnings[message] = RuntimeWarning
        for message, category in record.warnings.items():
            if message in self._warned:
                continue
            self._warned.add(message)
            if channel.rank == 0:
                logger.warning("%s (in %s)", message, name)
            warn(message, category)

    def update(
        self,
        *,
        version: int | str | None = None,
        in_flight: InFlight = "wait",
        verify: bool = False,
    ) -> UpdateReport:
        """Bring every engine to the trainer's weights, and empty its caches. Collective.

        Args:
            version: The same on all ranks. Engines report it as their `weight_version`. It is an
                int, or printable text of up to 256 characters. With none, they report a new label.
            in_flight: Running requests end on the old weights ("wait"), are cut short ("abort"),
                or go on with the new ones ("keep").
            verify: As for `Resharder.run`.

        Raises:
            PydistError: This rank's input is bad, a weight has a NaN or an infinity, or the ranks
                disagree. No engine was touched. An engine that these weights would make wrong
                is refused by an error that is both this and a RankError.
            RankError: Another rank failed; or some engines did, and the rest are up to date. The
                message names each, with its state. The next call tries them again.

        Example:
            >>> engines.update(version=step)  # doctest: +SKIP
        """
        driver = self._require_ready()
        return self._update(driver, self._bind, _UpdateOptions(version, in_flight, verify))

    def start(
        self,
        *,
        version: int | str | None = None,
        in_flight: InFlight = "wait",
        verify: bool = False,
    ) -> Work[UpdateReport]:
        """Begin an `update`, and return a handle with `done()` and `wait()`. Collective.

        Until `wait` returns, the weights may be read but not changed. The update has ended when
        this returns if an `LLM` is in this process, or if it must first set up a GPU's connections.

        Args:
            version, in_flight, verify: As for `update`.

        Raises:
            PydistError: The last start has not been waited for. `wait` raises what `update` would.

        Example:
            >>> started = engines.start(version=step)  # doctest: +SKIP
            >>> model(batch).loss.backward()  # doctest: +SKIP
            >>> started.wait()  # doctest: +SKIP
        """
        driver = self._require_ready()
        leases: list[Lease] = []

        def bind_and_lease() -> BoundTensors:
            tensors = self._bind()
            leases.extend(lease(tensors, None))
            if driver.model.draft:
                leases.extend(lease(driver.model.draft.tensors_beside(tensors), None))
            return tensors

        # The tensors are bound now. An error in that is raised inside the update, where the other
        # ranks learn of it.
        bound = capture(bind_and_lease)
        options = _UpdateOptions(version, in_flight, verify)
        update = partial(self._update, driver, bound.result, options)

        has_local_engine = any(client.is_local for client in driver.clients.values())
        if has_local_engine or (gpus_of(leases) and not driver.is_settled):
            self._started = Work(capture(update), leases, [])
        else:
            self._started = in_background(self._group, leases, update)
        return self._started

    def _bind(self) -> BoundTensors:
        assert self._model is not None
        assert self._driver is not None
        tensors = self._model.bind()
        if draft := self._driver.model.draft:
            draft.bind_beside(tensors)
        return tensors

    def _check(
        self,
        channel: Collective,
        driver: Driver,
        bind: Callable[[], BoundTensors],
        options: _UpdateOptions,
    ) -> tuple[BoundTensors, Command]:
        """Collective. Refuse all that can be refused before an engine is touched.

        Returns the tensors to send, and the template of the update's commands.
        """
        model = self._model
        assert model is not None
        version, in_flight, verify = options
        awaited = "the trainer's other ranks (phase: check)"
        # Rank 1 logs too, since rank 0 may be the one that is late.
        with (
            logging_long_waits(lambda: awaited, is_enabled=channel.rank < 2),
            model.checking(channel, bind, is_served=True) as (ballot, tensors),
        ):
            modes = get_args(InFlight)
            if in_flight not in modes:
                raise PydistError(f"in_flight must be one of {modes}, not {in_flight!r}")
            version = checked_version(version)
            ballot.vote("the version", None if version is None else str(version))
            ballot.vote("the options", f"{in_flight=}, {verify=}")
            ballot.vote("the Engines", driver.options.store.port)
            as_float16 = "float16" in driver.coordinator.dtypes
            model.require_finite(tensors, "no engine was updated", as_float16=as_float16)
            if driver.model.has_thawed():
                ballot.vote("thawed", True)
        for topic in ("the Engines", "the version", "the options"):
            ballot.require_same(topic)
        if driver.model.draft:
            driver.model.draft.check(channel, tensors, as_float16=as_float16)

        if ballot.values("thawed", bool):
            # An engine may go without a frozen parameter, and not without a trained one. So each
            # connection is made, and proven, again.
            driver.model.forget_thawed()
            driver.coordinator.connections.clear()
        template = Command(name="status", version=version, in_flight=in_flight, verify=bool(verify))
        return tensors, template

    def _update(
        self, driver: Driver, bind: Callable[[], BoundTensors], options: _UpdateOptions
    ) -> UpdateReport:
        """Collective. The work of `update` and of `start`."""
        began = time.perf_counter()
        with self._collective_call(driver, "Engines.update") as (channel, record):
            tensors, template = self._check(channel, driver, bind, options)
            record.seconds["check"] = time.perf_counter() - began
            failures = driver.run(channel, driver.coordinator.update(template), record, tensors)
            transfer = join_reports(record.reports)
            totals = _gather_totals(channel, transfer, record.paused_seconds)
        if failures:
            raise _update_error(failures)

        seconds = time.perf_counter() - began
        figures = _figures(seconds, record, totals, delta=driver.options.delta)
        logger.info(
            "updated %s to version %s in %.3f s, paused for %.3f s; sent %s at %.1f GB/s",
            abbreviate(driver.coordinator.statuses),
            options.version,
            seconds,
            totals.paused_seconds,
            in_units(totals.wire_bytes),
            figures["GB_per_second"],
        )
        return UpdateReport(
            options.version, totals.paused_seconds, transfer, tuple(figures.items())
        )

    def status(self) -> dict[str, EngineStatus]:
        """Each engine's `.state` and `.version`, by its URL. Collective.

        The state is "current" with the last update's weights, "stale" with other whole weights, as
        after a restart, "torn" if it serves nothing until an update succeeds, and "away" if it
        does not answer.

        Example:
            >>> engines.status()  # doctest: +SKIP
            {'http://host:8000': EngineStatus(state='current', version=7)}
        """
        driver = self._require_ready()
        with self._collective_call(driver, "Engines.status") as (channel, record):
            standings = driver.run(channel, driver.coordinator.standings(), record)
        return {name: EngineStatus(state, version) for name, (state, version) in standings.items()}

    def _agree_on(self, channel: Collective, engines: Engine | Iterable[Engine]) -> list[Engine]:
        """Collective. The given engines as a list, if all ranks have given the same."""
        with channel.all_or_raise() as ballot:
            listed = listed_engines(engines)
            descriptions = [
                (engine if isinstance(engine, str) else "an LLM", engine in self._names)
                for engine in listed
            ]
            ballot.vote("the engines", descriptions)
        ballot.require_same("the engines")
        return listed

    def add(self, engines: Engine | Iterable[Engine]) -> None:
        """Connect to more engines, which get their weights at the next update. Collective.

        Args:
            engines: As for `connect_engines`. One that is there already is left as it is.

        Raises:
            PydistError, RankError: As for `connect_engines`. Then none is added.

        Example:
            >>> engines.add("http://spare:8000")  # doctest: +SKIP
        """
        driver = self._require_ready()
        with self._collective_call(driver, "Engines.add") as (channel, record):
            earlier_clients = dict(driver.clients)
            try:
                new_names = self._add_clients(driver, channel, self._agree_on(channel, engines))
                adding = driver.coordinator.add(list(new_names.values()))
                aliases, failure = driver.run(channel, adding, record)
                if failure:
                    raise _connect_error(failure)
            except BaseException:
                driver.clients = earlier_clients
                raise
            for engine, name in new_names.items():
                self._names[engine] = aliases.get(name, name)

    def _add_clients(
        self, driver: Driver, channel: Collective, engines: Iterable[Engine]
    ) -> dict[Engine, str]:
        """Give the driver a client for each new engine that this rank calls. Returns all names."""
        new_names: dict[Engine, str] = {}
        for engine in engines:
            if engine in self._names:
                continue
            client = client_for(engine, self._api_key, driver.options.timeout)
            # Every `LLM` has the same name, so the later ones are numbered.
            taken = [*self._names.values(), *new_names.values()]
            name = f"{client.name} {len(taken)}" if client.name in taken else client.name
            new_names[engine] = name
            if client.is_local or channel.rank == 0:
                driver.clients[name] = client
        return new_names

    def remove(self, engines: Engine | Iterable[Engine]) -> None:
        """Stop updating some engines, which go on serving what they have. Collective.

        Args:
            engines: As they were added.

        Raises:
            PydistError: One is not among these Engines.

        Example:
            >>> engines.remove("http://spare:8000")  # doctest: +SKIP
        """
        driver = self._require_ready()
        with self._collective_call(driver, "Engines.remove") as (channel, _):
            listed = self._agree_on(channel, engines)
        for engine in listed:
            if engine not in self._names:
                raise PydistError(f"{engine} is not among these Engines")
        names = list(dict.fromkeys(self._names[engine] for engine in listed))
        self._names = {engine: name for engine, name in self._names.items() if name not in names}
        driver.remove(names)

    def close(self) -> None:
        """Wait for any start, and leave all engines, which go on serving. Not collective."""
        try:
            wait_if_forgotten(self._started)
        finally:
            await_end(self._started)
            if self._driver:
                self._driver.remove(list(self._driver.coordinator.statuses))
            self._names.clear()
            self._driver = None
            self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _gather_totals(
    channel: Collective, transfer: ReshardReport, paused_seconds: float
) -> _UpdateTotals:
    """Collective. Add up the bytes of all ranks, and find the longest pause."""
    changed_bytes = (transfer.changed_share or 0) * transfer.sent_bytes
    own = _UpdateTotals(transfer.sent_bytes, transfer.wire_bytes, changed_bytes, paused_seconds)
    ranks = channel.gather(own, _UpdateTotals)
    return _UpdateTotals(
        sent_bytes=sum(rank.sent_bytes for rank in ranks),
        wire_bytes=sum(rank.wire_bytes for rank in ranks),
        changed_bytes=sum(rank.changed_bytes for rank in ranks),
        paused_seconds=max(rank.paused_seconds for rank in ranks),
    )


def _figures(
    seconds: float, record: CallRecord, totals: _UpdateTotals, *, delta: bool
) -> dict[str, float]:
    """The figures of `UpdateReport.metrics`, by name."""
    figures = {"seconds": seconds, "check_seconds": record.seconds["check"]}
    for phase in PHASES.values():
        figures[f"{phase.name}_seconds"] = record.seconds[phase.name]
    sending_seconds = record.seconds["stage"] + record.seconds["transfer"]
    figures["sent_bytes"] = totals.sent_bytes
    figures["wire_bytes"] = totals.wire_bytes
    figures["GB_per_second"] = totals.wire_bytes / 1e9 / (sending_seconds or 1)
    if delta:
        figures["changed_share"] = totals.changed_bytes / (totals.sent_bytes or 1)
    return figures


def _connect_error(failure: ConnectFailure) -> PydistError | RankError:
    message = f"cannot connect to {failure.engine}: {failure.fault.text}"
    if failure.fault.is_unfit:
        return UnfitError(message)
    return PydistError(message) if failure.fault.is_bad_input else RankError(message)


def _update_error(failures: Mapping[str, UpdateFailure]) -> RankError:
    """The error of an update that some engines have missed."""
    message = "\n".join(
        f"{engine} was not updated, and {failure.fate}: {failure.fault.text}"
        for engine, failure in failures.items()
    )
    is_refusal = any(failure.fault.is_unfit for failure in failures.values())
    error = UnfitError(message) if is_refusal else RankError(message)
    if any(failure.may_be_changed for failure in failures.values()):
        error.destination = "partial"
    return error
