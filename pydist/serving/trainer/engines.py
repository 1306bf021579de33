"""One call after each training step brings every engine to the trainer's weights."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self, get_args

from pydist._warnings import warn
from pydist.core.errors import PydistError, RankError, some
from pydist.core.planning.report import joined
from pydist.core.planning.summary import in_units
from pydist.reshard.started import (
    Work,
    await_end,
    gpus_of,
    in_background,
    require_waited,
    wait_if_forgotten,
)
from pydist.serving.protocol.coordinator import Failure
from pydist.serving.protocol.labels import checked_version
from pydist.serving.protocol.commands import Command, InFlight, Version
from pydist.serving.protocol.steps import Fault, UnfitError
from pydist.serving.trainer.builtin import ApiKey, Engine, client_for, listed_engines
from pydist.serving.trainer.driver import PHASES, Driver, Tally
from pydist.serving.trainer.reports import EngineStatus, UpdateReport
from pydist.serving.trainer.waiting import logger, telling_of_waits
from pydist.shell.background import capture
from pydist.shell.channel import Collective, collective
from pydist.shell.groups import Group
from pydist.weights.binding.binding import BoundTensors, lease
from pydist.weights.binding.lease import Lease
from pydist.weights.sharded_model import ShardedModel


class Engines:
    """Live engines that follow a trainer. Get one from `connect_engines`."""

    def __init__(
        self,
        driver: Driver,
        group: Group | None,
        model: ShardedModel,
        api_key: ApiKey,
    ) -> None:
        self._driver: Driver | None = driver
        self._model: ShardedModel | None = model
        self._group, self._api_key = group, api_key
        self._names: dict[Engine, str] = {}
        """Two URLs of one server have one name."""
        self._told: set[str] = set()
        self._started: Work[UpdateReport] | None = None

    def _open(self) -> Driver:
        require_waited(self._started)
        if self._driver is None:
            raise PydistError("these Engines are closed")
        return self._driver

    @contextmanager
    def _call(self, driver: Driver, name: str) -> Iterator[tuple[Collective, Tally]]:
        """Warnings wait for its end, since one may be raised."""
        tally = Tally()
        try:
            with collective(self._group, name, driver.trainer.timeout) as channel:
                yield channel, tally
        except RankError as error:
            if tally.has_written:  # The trainer has lost a rank, and no engine could be asked.
                error.destination = "partial"
            raise
        for group, reason in driver.coordinator.apart.items():
            message = f"{some(group)} each get their own copy of the weights: {reason}"
            tally.warnings[message] = RuntimeWarning
        for message in [message for message in tally.warnings if message not in self._told]:
            self._told.add(message)
            if channel.rank == 0:
                logger.warning("%s (in %s)", message, name)
            warn(message, tally.warnings[message])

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
        driver = self._open()
        return self._update(driver, self._bind, version, in_flight, verify)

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
        driver, leases = self._open(), list[Lease]()

        def leased() -> BoundTensors:
            leases.extend(lease(source := self._bind(), None))
            return source

        call = partial(self._update, driver, capture(leased).result, version, in_flight, verify)
        is_local = any(client.is_local for client in driver.clients.values())
        if is_local or (gpus_of(leases) and not driver.is_settled):
            self._started = Work(capture(call), leases, [])
        else:
            self._started = in_background(self._group, leases, call)
        return self._started

    def _bind(self) -> BoundTensors:
        assert self._model is not None
        return self._model.bind()

    def _check(
        self,
        channel: Collective,
        driver: Driver,
        bind: Callable[[], BoundTensors],
        version: Version,
        options: tuple[InFlight, bool],
    ) -> tuple[BoundTensors, Command]:
        """All that can be refused before an engine is touched."""
        model = self._model
        assert model is not None
        in_flight, verify = options
        awaited = "the trainer's other ranks (phase: check)"
        with (
            telling_of_waits(lambda: awaited, is_told=channel.rank < 2),
            model.checking(channel, bind, is_served=True) as (ballot, source),
        ):
            modes = get_args(InFlight)
            if in_flight not in modes:
                raise PydistError(f"in_flight must be one of {modes}, not {in_flight!r}")
            label = checked_version(version)
            ballot.vote("the version", None if label is None else str(label))
            ballot.vote("the options", f"{in_flight=}, {verify=}")
            ballot.vote("the Engines", driver.trainer.store.port)
            as_float16 = "float16" in driver.coordinator.dtypes
            model.require_finite(source, "no engine was updated", as_float16=as_float16)
            if driver.source.has_thawed():
                ballot.vote("thawed", True)
        for topic in ("the Engines", "the version", "the options"):
            ballot.require_same(topic)

        if ballot.values("thawed", bool):
            # An engine may go without a frozen parameter, and not without a trained one. So each
            # connection is made, and proven, again.
            driver.source.forget_thawed()
            driver.coordinator.connections.clear()
        return source, Command(
            name="status", version=label, in_flight=in_flight, verify=bool(verify)
        )

    def _update(
        self,
        driver: Driver,
        bind: Callable[[], BoundTensors],
        version: Version,
        in_flight: InFlight,
        verify: bool,
    ) -> UpdateReport:
        began, coordinator = time.perf_counter(), driver.coordinator
        with self._call(driver, "Engines.update") as (channel, tally):
            source, order = self._check(channel, driver, bind, version, (in_flight, verify))
            tally.seconds["check"] = time.perf_counter() - began
            failures = driver.run(channel, coordinator.update(order), tally, source)
            transfer = joined(tally.reports)
            changed = (transfer.changed_share or 0) * transfer.sent_bytes
            own = transfer.sent_bytes, transfer.wire_bytes, changed, tally.paused_seconds
            sent, wire, changes, pauses = zip(
                *channel.gather(own, tuple[int, int, float, float]), strict=True
            )
        if failures:
            raise _error(failures)
        sent_bytes, seconds = sum(sent), time.perf_counter() - began
        speed = sum(wire) / 1e9 / (tally.seconds["stage"] + tally.seconds["transfer"] or 1)
        phases = ["check", *(phase for phase, _ in PHASES.values())]
        figures = {"seconds": seconds} | {
            f"{phase}_seconds": tally.seconds[phase] for phase in phases
        }
        figures |= {"sent_bytes": sent_bytes, "wire_bytes": sum(wire), "GB_per_second": speed}
        if driver.trainer.delta:
            figures["changed_share"] = sum(changes) / (sent_bytes or 1)
        report = UpdateReport(version, max(pauses), transfer, tuple(figures.items()))
        logger.info(
            "updated %s to version %s in %.3f s, paused for %.3f s; sent %s at %.1f GB/s",
            *(some(coordinator.statuses), version, seconds, report.paused_seconds),
            *(in_units(sum(wire)), speed),
        )
        return report

    def status(self) -> dict[str, EngineStatus]:
        """Each engine's `.state` and `.version`, by its URL. Collective.

        The state is "current" with the last update's weights, "stale" with other whole weights, as
        after a restart, "torn" if it serves nothing until an update succeeds, and "away" if it
        does not answer.

        Example:
            >>> engines.status()  # doctest: +SKIP
            {'http://host:8000': EngineStatus(state='current', version=7)}
        """
        driver = self._open()
        with self._call(driver, "Engines.status") as (channel, tally):
            found = driver.run(channel, driver.coordinator.standings(), tally)
        return {x: EngineStatus(*its) for x, its in found.items()}

    def _agree_on(self, channel: Collective, engines: Engine | Iterable[Engine]) -> list[Engine]:
        with channel.all_or_raise() as ballot:
            listed = listed_engines(engines)
            known = [(x if isinstance(x, str) else "an LLM", x in self._names) for x in listed]
            ballot.vote("the engines", known)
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
        driver, new = self._open(), dict[Engine, str]()
        with self._call(driver, "Engines.add") as (channel, tally), ExitStack() as undo:
            undo.callback(setattr, driver, "clients", dict(driver.clients))
            for engine in (x for x in self._agree_on(channel, engines) if x not in self._names):
                client = client_for(engine, self._api_key, driver.trainer.timeout)
                taken = [*self._names.values(), *new.values()]
                name = client.name if client.name not in taken else f"{client.name} {len(taken)}"
                new[engine] = name
                if client.is_local or channel.rank == 0:
                    driver.clients[name] = client
            twins, failure = driver.run(channel, driver.coordinator.add([*new.values()]), tally)
            if failure:
                raise _connecting_error(*failure)
            undo.pop_all()
            self._names |= {engine: twins.get(name, name) for engine, name in new.items()}

    def remove(self, engines: Engine | Iterable[Engine]) -> None:
        """Stop updating some engines, which go on serving what they have. Collective.

        Args:
            engines: As they were added.

        Raises:
            PydistError: One is not among these Engines.

        Example:
            >>> engines.remove("http://spare:8000")  # doctest: +SKIP
        """
        with self._call(driver := self._open(), "Engines.remove") as (channel, _):
            listed = self._agree_on(channel, engines)
        for engine in (engine for engine in listed if engine not in self._names):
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
            self._driver = self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _connecting_error(engine: str, fault: Fault) -> PydistError | RankError:
    message = f"cannot connect to {engine}: {fault.text}"
    if fault.is_unfit:
        return UnfitError(message)
    return PydistError(message) if fault.is_bad_input else RankError(message)


def _error(failures: Mapping[str, Failure]) -> RankError:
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
