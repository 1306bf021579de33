"""`Engines`: one call after each training step brings every engine to the trainer's weights."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Self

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
from pydist.reshard.transports.cuda_driver import StagingReserve
from pydist.serving.http import ApiKey
from pydist.serving.protocol.commands import InFlight, Owner
from pydist.serving.protocol.coordinator import UpdateOutcome
from pydist.serving.protocol.problems import ConnectFailure, UpdateFailure
from pydist.serving.protocol.steps import Difference, UnfitError
from pydist.serving.trainer.builtin import Engine, client_for, listed_engines
from pydist.serving.trainer.driver import PHASES, CallRecord, Driver, logger
from pydist.serving.trainer.options import UpdateOptions, new_owner
from pydist.serving.trainer.reports import EngineStatus, UpdateReport
from pydist.serving.trainer.signals import SignalGuard
from pydist.shell.background import capture, run_or_defer
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.shell.nccl_settings import why_kernels_queue
from pydist.shell.timeouts import Timeout
from pydist.weights.binding.binding import BoundTensors, lease
from pydist.weights.binding.lease import Lease
from pydist.weights.sharded_model import ShardedModel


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
        self._reserve = StagingReserve()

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

        for group, reason in driver.roster.unjoinable.items():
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
        keep_kv_cache: bool = False,
        drain_timeout: Timeout | None = None,
        max_unavailable: int | None = None,
        verify: bool = False,
    ) -> UpdateReport:
        """Bring every engine to the trainer's weights. Collective.

        Requests that arrive meanwhile wait, and none of them hits what older weights have cached.

        Args:
            version: The same on all ranks. Engines report it as their `weight_version`. It is an
                int, or printable text of up to 256 characters. With none, they report a new label.
            in_flight: Running requests end on the old weights ("wait"), are cut short ("abort"),
                or go on with the new ones ("keep").
            keep_kv_cache: With "keep", running requests go on over the KV that they have, and no
                token is computed again.
            drain_timeout: With "wait", requests that still run after this long are cut short.
            max_unavailable: The most servers that are paused at once.
            verify: As for `Resharder.run`.

        Raises:
            PydistError: This rank's input is bad, a weight has a NaN or an infinity, or the ranks
                disagree. No engine was touched. An engine that these weights would make wrong
                is refused by an error that is both this and a RankError.
            RankError: Another rank failed; or some engines did, and the rest are up to date. The
                message names each, with its state. The next call tries them again. An engine
                that a newer trainer has connected to is one that fails.

        Example:
            >>> engines.update(version=step)  # doctest: +SKIP
        """
        driver = self._require_ready()
        options = UpdateOptions(
            version=version,
            in_flight=in_flight,
            keep_kv_cache=keep_kv_cache,
            drain_timeout=drain_timeout,
            max_unavailable=max_unavailable,
            verify=verify,
        )
        return self._update(driver, self._bind, options, SignalGuard(driver.release))

    def start(
        self,
        *,
        version: int | str | None = None,
        in_flight: InFlight = "wait",
        keep_kv_cache: bool = False,
        drain_timeout: Timeout | None = None,
        max_unavailable: int | None = None,
        verify: bool = False,
    ) -> Work[UpdateReport]:
        """Begin an `update`, and return a handle with `done()` and `wait()`. Collective.

        Until `wait` returns, the weights may be read but not changed. The update has ended when
        this returns if an `LLM` is in this process, if it must first set up a GPU's connections,
        or if it takes NCCL under a setting such as CUDA_DEVICE_MAX_CONNECTIONS=1.

        Args:
            version, in_flight, keep_kv_cache, drain_timeout, max_unavailable, verify: As for
                `update`.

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
        options = UpdateOptions(
            version=version,
            in_flight=in_flight,
            keep_kv_cache=keep_kv_cache,
            drain_timeout=drain_timeout,
            max_unavailable=max_unavailable,
            verify=verify,
        )
        guard = SignalGuard(driver.release)
        update = partial(self._update, driver, bound.result, options, guard)

        has_local_engine = any(client.is_local for client in driver.clients.values())
        must_set_up = gpus_of(leases) and not driver.is_settled
        would_share_queue = why_kernels_queue() and driver.may_take_nccl
        if has_local_engine or must_set_up or would_share_queue:
            self._started = Work(capture(update), leases, [])
        else:
            self._reserve.fill()
            guard.install()  # The update's own thread cannot.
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
        record: CallRecord,
        bind: Callable[[], BoundTensors],
        options: UpdateOptions,
    ) -> tuple[BoundTensors, UpdateOptions]:
        """Collective. Refuse all that can be refused before an engine is touched.

        Returns the tensors to send, and the checked options.
        """
        model = self._model
        assert model is not None
        record.waits.waiting("check", lambda: "the trainer's other ranks (phase: check)")
        # Rank 1 logs too, since rank 0 may be the one that is late.
        with (
            record.waits.logging(is_enabled=channel.rank < 2),
            model.checking(channel, bind, is_served=True) as (ballot, tensors),
        ):
            options = options.checked()
            ballot.vote("the version", None if options.version is None else str(options.version))
            ballot.vote("the options", options.described())
            ballot.vote("the Engines", driver.options.store.port)
            as_float16 = "float16" in driver.roster.dtypes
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
            driver.roster.connections.clear()
        return tensors, options

    def _update(
        self,
        driver: Driver,
        bind: Callable[[], BoundTensors],
        options: UpdateOptions,
        guard: SignalGuard,
    ) -> UpdateReport:
        """Collective. The work of `update` and of `start`."""
        with self._reserve.in_use():
            outcome, report = self._roll_out(driver, bind, options, guard)
        if outcome.failures:
            raise _update_error(outcome.failures)
        return report

    def _roll_out(
        self,
        driver: Driver,
        bind: Callable[[], BoundTensors],
        options: UpdateOptions,
        guard: SignalGuard,
        names: Sequence[str] | None = None,
    ) -> tuple[UpdateOutcome, UpdateReport]:
        """Collective. Update the named engines, or all. No engine's failure is raised."""
        began = time.perf_counter()
        try:
            with self._collective_call(driver, "Engines.update") as (channel, record):
                tensors, options = self._check(channel, driver, record, bind, options)
                record.seconds["check"] = time.perf_counter() - began
                template = options.template(driver.options)
                update = driver.coordinator.update(template, options.manner(driver.options), names)
                guard.install()
                outcome = driver.run(channel, update, record, tensors, guard)
                transfer = join_reports(record.reports)
                totals = _gather_totals(channel, transfer, record.paused_seconds)
        finally:
            run_or_defer(guard.uninstall)

        seconds = time.perf_counter() - began
        figures = _figures(seconds, record, totals, delta=driver.options.delta)
        if outcome.updated:
            logger.info(
                "updated %s to version %s in %.3f s, paused for %.3f s; sent %s at %.1f GB/s",
                abbreviate(outcome.updated),
                options.version,
                seconds,
                totals.paused_seconds,
                in_units(totals.wire_bytes),
                figures["GB_per_second"],
            )
        paused_seconds = totals.paused_seconds
        report = UpdateReport(options.version, paused_seconds, transfer, tuple(figures.items()))
        return outcome, report

    def verify(self) -> None:
        """Check that every engine holds the trainer's weights, bit for bit. Collective.

        It compares checksums, writes nothing, and pauses no engine.

        Raises:
            PydistError: An engine's weights differ. The message names each such engine, and a
                tensor. The error is a RankError too.
            RankError: An engine could not be compared, as when it is away, torn or asleep.

        Example:
            >>> engines.verify()  # doctest: +SKIP
        """
        driver = self._require_ready()
        assert self._model is not None
        with self._collective_call(driver, "Engines.verify") as (channel, record):
            with self._model.checking(channel, self._bind, is_served=True) as (ballot, tensors):
                ballot.vote("the Engines", driver.options.store.port)
            ballot.require_same("the Engines")
            differences = driver.run(channel, driver.coordinator.verify(), record, tensors)
        if differences:
            raise _verify_error(differences)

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

    def _agree_on(
        self, channel: Collective, engines: Engine | Iterable[Engine], owner: Owner
    ) -> tuple[list[Engine], Owner]:
        """Collective. The engines as a list, if all ranks gave the same, and rank 0's claim."""
        with channel.all_or_raise() as ballot:
            if channel.rank == 0:
                ballot.vote("owner", owner)
            listed = listed_engines(engines)
            descriptions = [
                (engine if isinstance(engine, str) else "an LLM", engine in self._names)
                for engine in listed
            ]
            ballot.vote("the engines", descriptions)
        ballot.require_same("the engines")
        return listed, ballot.values("owner", Owner)[0]

    def add(self, engines: Engine | Iterable[Engine]) -> None:
        """Connect to more engines, which get their weights at the next update. Collective.

        If that update has the last one's version and weights, it pauses only the new engines.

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
                listed, claim = self._agree_on(channel, engines, new_owner())
                new_names = self._add_clients(driver, channel, listed)
                adding = driver.coordinator.add(list(new_names.values()), claim)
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
        with self._collective_call(driver, "Engines.remove") as (channel, _record):
            listed, _ = self._agree_on(channel, engines, new_owner())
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
                self._driver.remove(list(self._driver.roster.statuses))
            self._names.clear()
            self._driver = None
            self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def update_servers(
    engines: Engines, urls: Sequence[str], owner: Owner, options: UpdateOptions
) -> tuple[UpdateOutcome, UpdateReport]:
    """Collective. The work of `Feed.update`, for servers that need not have been added."""
    driver = engines._require_ready()
    with engines._collective_call(driver, "Feed.update") as (channel, record):
        listed, claim = engines._agree_on(channel, urls, owner)
        engines._names |= engines._add_clients(driver, channel, listed)
        names = [engines._names[url] for url in listed]
        driver.run(channel, driver.coordinator.claim(names, claim), record)
    return engines._roll_out(driver, engines._bind, options, SignalGuard(driver.release), names)


def why_kv_cannot_be_kept(engines: Engines) -> str | None:
    """Why some of the engines would refuse `keep_kv_cache`, if any would."""
    roster = engines._require_ready().roster
    objections = (roster.first_status(name).profile.cannot_keep_kv for name in roster.statuses)
    return next(filter(None, objections), None)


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


def _verify_error(differences: Sequence[Difference]) -> RankError:
    """The error of a `verify`, with one line for each engine."""
    lines: dict[str, str] = {}
    for engine, text, is_certain in sorted(differences, key=lambda found: not found.is_certain):
        verdict = "does not hold the trainer's weights" if is_certain else "cannot be compared"
        lines.setdefault(engine, f"{engine} {verdict}: {text}")
    message = "\n".join(lines.values())
    is_certain = any(difference.is_certain for difference in differences)
    return UnfitError(message) if is_certain else RankError(message)
