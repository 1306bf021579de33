"""One call after each training step brings every engine to the trainer's weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Literal, Protocol, Self, TypeAlias, get_args
from urllib.parse import urlsplit

from pydist.core.errors import PydistError, RankError
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.pace import STAGING_BYTES
from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import End
from pydist.core.planning.report import ReshardReport, joined
from pydist.core.values import as_int
from pydist.engines import door
from pydist.engines.controls import InFlight, InProcess, Server, url_of
from pydist.engines.fleet import Fleet
from pydist.engines.member import Member
from pydist.engines.site import Trainer
from pydist.shell.group.background import outcome
from pydist.shell.group.channel import collective
from pydist.shell.group.groups import Group, session_of
from pydist.shell.group.timeouts import Timeout, as_timedelta
from pydist.shell.sync.discovery import layout_of
from pydist.shell.sync.started import (
    Started,
    await_end,
    in_background,
    require_waited,
    wait_if_forgotten,
)
from pydist.tensors.weights.adapters import with_adapters_merged
from pydist.tensors.weights.binding import Bound, Weights, hold
from pydist.tensors.weights.hold import Hold


class _Llm(Protocol):
    @property
    def llm_engine(self) -> object: ...


Engine: TypeAlias = str | _Llm


@dataclass(frozen=True)
class UpdateReport:
    """What `Engines.update` did.

    Attributes:
        version: As it was given.
        paused_seconds: The longest that an engine was held, with its wait for running requests.
        transfer: This rank's, summed over the engines.
    """

    version: int | str | None
    paused_seconds: float
    transfer: ReshardReport


def _listed(engines: Engine | Iterable[Engine]) -> list[Engine]:
    """URLs in one spelling, and each engine once."""
    given = [engines] if isinstance(engines, str) or not isinstance(engines, Iterable) else engines
    found: list[Engine] = []
    for engine in given:
        if not isinstance(engine, str) and not hasattr(engine, "llm_engine"):
            raise PydistError(f"an engine is a URL or a vllm.LLM, not {engine!r:.60}")
        found.append(url_of(engine) if isinstance(engine, str) else engine)
    return list(dict.fromkeys(found))


def _name(engine: Engine) -> str:
    return engine if isinstance(engine, str) else "the LLM"


class Engines:
    """Live engines that follow a trainer. Get one from `connect_engines`."""

    def __init__(
        self, trainer: Trainer, end: End, weights: Weights | None, api_key: str | None
    ) -> None:
        self._fleet: Fleet | None = Fleet(trainer)
        self._end, self._weights, self._api_key = end, weights, api_key
        self._members: dict[Engine, Member] = {}
        self._started: Started[UpdateReport] | None = None

    def _open(self) -> Fleet:
        require_waited(self._started)
        if self._fleet is None:
            raise PydistError("these Engines are closed")
        return self._fleet

    def update(
        self,
        *,
        version: int | str | None = None,
        in_flight: InFlight = "wait",
        verify: bool = False,
    ) -> UpdateReport:
        """Bring every engine to the trainer's weights, and empty its caches. Collective.

        Args:
            version: The same on all ranks. vLLM reports it as its `weight_version`.
            in_flight: Running requests end on the old weights ("wait"), are cut short ("abort"),
                or go on with the new ones ("keep").
            verify: As for `Resharder.run`.

        Raises:
            PydistError: This rank's input is bad or the ranks disagree. No engine was touched.
            RankError: Another rank failed; or some engines did, and the rest are up to date. The
                message names each. The next call tries them again.

        Example:
            >>> engines.update(version=step)  # doctest: +SKIP
        """
        return self._update(self._open(), self._bind, version, in_flight, verify)

    def start(
        self,
        *,
        version: int | str | None = None,
        in_flight: InFlight = "wait",
        verify: bool = False,
    ) -> Started[UpdateReport]:
        """Begin an `update`, and return a handle with `done()` and `wait()`. Collective.

        Until `wait` returns, the weights may be read but not changed. An `LLM` in this process
        takes one call at a time, so with one the update has ended when this returns.

        Args:
            version, in_flight, verify: As for `update`.

        Raises:
            PydistError: The last start has not been waited for. `wait` raises what `update` would.

        Example:
            >>> started = engines.start(version=step)  # doctest: +SKIP
            >>> model(batch).loss.backward()  # doctest: +SKIP
            >>> started.wait()  # doctest: +SKIP
        """
        fleet, holds = self._open(), list[Hold]()

        def held() -> Bound:
            holds.extend(hold(source := self._bind(), None))
            return source

        call = partial(self._update, fleet, outcome(held).result, version, in_flight, verify)
        are_apart = all(isinstance(engine, str) for engine in self._members)
        self._started = (
            in_background(fleet.trainer.group, holds, call)
            if are_apart
            else Started(outcome(call), holds, [])
        )
        return self._started

    def _bind(self) -> Bound:
        source = Bound(with_adapters_merged(self._weights), self._end, "source")
        source.check_settings()
        return source

    def _update(
        self,
        fleet: Fleet,
        bind: Callable[[], Bound],
        version: int | str | None,
        in_flight: InFlight,
        verify: bool,
    ) -> UpdateReport:
        trainer, label = fleet.trainer, None if version is None else str(version)
        members = list(self._members.values())
        with trainer.collective("Engines.update") as channel:
            with channel.together() as ballot:
                if in_flight not in (modes := get_args(InFlight)):
                    raise PydistError(f"in_flight must be one of {modes}, not {in_flight!r}")
                ballot.vote("the version", label)
                ballot.vote("the options", f"{in_flight=}, {verify=}")
                ballot.vote("the Engines", trainer.store.port)
                source = bind()
            for topic in ("the Engines", "the version", "the options"):
                ballot.require_same(topic)
            reports, faults = fleet.update(
                members, lambda site: site.update(source, label, in_flight, verify)
            )
            with channel.together() as ballot:
                ballot.vote("torn", [member.is_torn for member in faults])
                ballot.vote("held", max((member.held_seconds for member in members), default=0))
        if faults:
            torn = zip(*ballot.values("torn", list[bool]), strict=True)
            raise _failure(faults, [any(each) for each in torn])
        return UpdateReport(version, max(ballot.values("held", float)), joined(reports))

    def _agree_on(self, engines: Engine | Iterable[Engine], step: str) -> tuple[list[Engine], int]:
        with self._open().trainer.collective(step) as channel:
            with channel.together() as ballot:
                listed = _listed(engines)
                ballot.vote("the engines", [(_name(e), e in self._members) for e in listed])
            ballot.require_same("the engines")
        return listed, channel.rank

    def add(self, engines: Engine | Iterable[Engine]) -> None:
        """Connect to more engines, which get their weights at the next update. Collective.

        Args:
            engines: As for `connect_engines`. One that is there already is left as it is.

        Raises:
            PydistError, RankError: As for `connect_engines`. Then none is added.

        Example:
            >>> engines.add("http://spare:8000")  # doctest: +SKIP
        """
        fleet, new = self._open(), dict[Engine, Member]()
        listed, rank = self._agree_on(engines, "Engines.add")
        for engine in (engine for engine in listed if engine not in self._members):
            if isinstance(engine, str):
                server = Server(engine, self._api_key, fleet.trainer.timeout)
                new[engine] = Member(engine, None if rank else server)
            else:
                new[engine] = Member(_name(engine), InProcess(engine))
        fleet.add(list(new.values()))
        self._members |= new

    def remove(self, engines: Engine | Iterable[Engine]) -> None:
        """Stop updating some engines, which go on serving what they have. Collective.

        Args:
            engines: As they were added.

        Raises:
            PydistError: One is not among these Engines.

        Example:
            >>> engines.remove("http://spare:8000")  # doctest: +SKIP
        """
        listed, _ = self._agree_on(engines, "Engines.remove")
        for engine in (engine for engine in listed if engine not in self._members):
            raise PydistError(f"{_name(engine)} is not among these Engines")
        for engine in listed:
            del self._members[engine]
        self._open().keep_only(self._members.values())

    def close(self) -> None:
        """Wait for any start, and leave all engines, which go on serving. Not collective."""
        try:
            wait_if_forgotten(self._started)
        finally:
            await_end(self._started)
            if self._fleet:
                self._fleet.close()
            self._members.clear()
            self._fleet = self._weights = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _failure(faults: dict[Member, Exception], torn: list[bool]) -> RankError:
    fates = ("its weights are as they were", "it serves nothing until an update succeeds")
    failure = RankError(
        "\n".join(
            f"{member.name} was not updated, and {fates[is_torn]}: {error}"
            for (member, error), is_torn in zip(faults.items(), torn, strict=True)
        )
    )
    failure.destination = "partial" if any(torn) else "untouched"
    failure.__cause__ = next(iter(faults.values()))
    return failure


def connect_engines(
    engines: Engine | Iterable[Engine],
    weights: Weights | None,
    *,
    model: ModelSpec | None = None,
    layout: Layout | None = None,
    lora: Literal["merge"] = "merge",
    group: Group | None = None,
    address: str | None = None,
    port: int | None = None,
    api_key: str | None = None,
    staging_bytes: int = STAGING_BYTES,
    timeout: Timeout = timedelta(minutes=10),
) -> Engines:
    """Join a trainer to live vLLM engines. Collective. No weight moves until `update`.

    Args:
        engines: Servers' URLs, the same on all ranks; or a `vllm.LLM`, each rank's own.
        weights: The trainer's module or mapping, as for `Resharder.run`.
        model: As for `layout_of`.
        layout: That of `weights`, where `layout_of` cannot tell it, as for Megatron.
        lora: A peft model's active adapters are merged into what is sent.
        group: The trainer's ranks. By default the default process group.
        address, port: Where rank 0 listens for the engines' workers. By default, a free port on
            the address by which it reaches the other hosts.
        api_key: Sent to the servers as a Bearer token.
        staging_bytes: The most that a rank holds beyond its weights, for each kind of engine.
        timeout: The longest wait for a rank or an engine, in seconds or as a timedelta.

    Raises:
        PydistError: An argument is bad, or an engine is not for pydist or not for this model.
        RankError: An engine is away, or one of its workers or another rank has failed or refused.

    Example:
        >>> with pydist.connect_engines("http://host:8000", model) as engines:  # doctest: +SKIP
        ...     engines.update(version=1)
    """
    limit = as_timedelta(timeout)
    with collective(group, "connect_engines", limit) as channel:
        with channel.together() as ballot:
            if lora != "merge":
                raise PydistError(f"lora must be 'merge', not {lora!r}")
            if layout is not None and model not in (None, layout.model):
                raise PydistError("model is not the layout's model; give only the layout")
            staging_bytes = as_int(staging_bytes, "staging_bytes", least=1)
            listed, plain = _listed(engines), with_adapters_merged(weights, values=False)
            ballot.vote("whether there is a layout", layout is not None)
            if channel.rank == 0:
                meeting = session_of(channel.group).meeting if channel.group else None
                hosts = [urlsplit(url).hostname for url in listed if isinstance(url, str)]
                hosts = [(meeting and meeting.address) or None, *hosts]
                address = (address or door.address_towards(filter(None, hosts))).strip()
                store = door.listen(address, as_int(port or 0, "port", least=0))
                ballot.vote("door", (address, store.port))
        ballot.require_same("whether there is a layout")
        layout = layout or layout_of(plain, model=model, group=group)
        with channel.together() as votes:
            if layout.ranks and max(layout.ranks) >= channel.size:
                raise PydistError(
                    f"the layout has rank {max(layout.ranks)}, but the group has {channel.size}"
                )
            if channel.rank:
                store = door.reach(*ballot.tally("door", tuple[str, int])[0])
            trainer = Trainer(group, layout, store, staging_bytes, limit)
            planner = Planner(layout, [layout], None, None)
            votes.vote("the layout", planner.digest)
            result = Engines(trainer, planner.ends(channel.rank)[0], weights, api_key)
        votes.require_same("the layout")
    result.add(listed)
    return result
