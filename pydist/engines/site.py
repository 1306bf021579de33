"""The trainer's side of one server, or of the LLMs that its ranks hold, one each.

A site has a connection of its own, so its failure leaves the others alone. Every method but `close`
is collective among the trainer's ranks, and raises on all of them or on none.
"""

import secrets
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from pydist.core.errors import RankError
from pydist.core.layouts.layout import Layout
from pydist.core.planning.report import ReshardReport
from pydist.engines import door
from pydist.engines.controls import Control, InFlight, Outline
from pydist.engines.feed import Absent, Feed
from pydist.shell.group.background import meanwhile
from pydist.shell.group.channel import Channel, collective
from pydist.shell.group.groups import Group
from pydist.shell.group.meeting import peek, polling
from pydist.tensors.weights.binding import Bound

_WAITS_IN_A_STEP = 5
"""A rank that talks to an engine may use up `timeout` this often while the others wait for it."""


class Trainer(NamedTuple):
    group: Group | None
    layout: Layout
    store: dist.TCPStore
    staging_bytes: int
    timeout: timedelta

    @contextmanager
    def collective(self, step: str) -> Iterator[Channel]:
        with collective(self.group, step, _WAITS_IN_A_STEP * self.timeout) as channel:
            yield channel


class Site:
    def __init__(self, name: str, control: Control | None, trainer: Trainer) -> None:
        """`control` is None on a rank that gives no orders to it."""
        self.name, self._control, self._trainer = name, control, trainer
        self.is_torn = False
        """Whether it may hold parts of two versions, and so has been barred."""
        self._owes_resume = self._may_sleep = False
        self._is_new = True
        self._cleanup = ExitStack()
        self._joined: tuple[door.Invitation, Feed] | None = None
        self._workers = range(0)

    def _drop(self) -> None:
        self._joined = None
        self._cleanup.close()

    def _wake(self, control: Control) -> bool:
        """Returns whether it was paused or asleep."""
        if (is_paused := control.is_paused()) and self._may_sleep and control.wake_weights():
            self._owes_resume = False
        return is_paused

    def _invite(self, channel: Channel) -> door.Invitation:
        trainer, outline = self._trainer, Outline(0, False)
        with channel.together() as ballot:
            if self._control:
                outline = self._control.outline()
                self._may_sleep = outline.may_sleep
                self._wake(self._control)
            ballot.vote("engine", (channel.rank, outline, secrets.token_hex(16)))
        engines = ballot.values("engine", tuple[int, Outline, str])
        counts = [each.workers for _, each, _ in engines]
        first = channel.size + sum(counts[: channel.rank])
        self._workers = range(first, first + outline.workers)
        self._may_sleep = any(each.may_sleep for _, each, _ in engines)
        place = trainer.store.host, trainer.store.port, engines[0][2], channel.size + sum(counts)
        return door.Invitation(
            *place, trainer.timeout.total_seconds(), trainer.staging_bytes, first
        )

    def _await_workers(self, invitation: door.Invitation, reply: Future[None]) -> None:
        room = door.room(self._trainer.store, invitation)
        for _ in polling(time.monotonic() + invitation.seconds):
            if room.check([f"here/{rank}" for rank in self._workers]):
                return
            if reply.done():
                reply.result()
                break
        raise RankError(
            f"its workers did not reach {invitation.address}:{invitation.port}; see its log, and "
            "give an address= and port= that they can reach"
        )

    def connect(self) -> None:
        control, trainer = self._control, self._trainer
        try:
            with trainer.collective("connect_engines") as channel:
                invitation = self._invite(channel)
                with channel.together():
                    if control:
                        info = invitation._asdict()
                        reply = meanwhile(
                            lambda: control.order("init_weight_transfer_engine", init_info=info)
                        )
                        # An LLM takes one call at a time. Closing the connection ends this one.
                        self._cleanup.callback(reply.exception, invitation.seconds)
                        self._await_workers(invitation, reply)
                with channel.together():
                    room = door.room(trainer.store, invitation)
                    connection = door.enter(room, invitation, channel.rank)
                    self._cleanup.callback(connection.close)
                    feed = Feed(connection, invitation, trainer.layout, None)
                    self._cleanup.callback(feed.close)
                    if control:
                        reply.result(invitation.seconds)
                        self._take_over(control, feed)
        except BaseException:
            with suppress(TimeoutError):
                self._drop()
            raise
        self._joined = invitation, feed

    def _take_over(self, control: Control, feed: Feed) -> None:
        """An update may have been left half done, by this trainer or by one that died."""
        states = [feed.states[rank] for rank in self._workers]
        self.is_torn = any(state.is_torn for state in states)
        if any(state.is_open for state in states):
            control.order("finish_weight_update")
        if self._is_new and any(map(any, states)):
            self._owes_resume = True
        self._is_new = False

    def _hold(self, control: Control, in_flight: InFlight) -> None:
        was_paused = self._wake(control)
        self._owes_resume |= not was_paused
        control.pause("keep" if was_paused and in_flight == "wait" else in_flight)

    def _let_go(self, control: Control) -> None:
        if self._owes_resume:
            control.resume()
        self._owes_resume = False

    def _transfer(self, source: Bound, version: str | None, verify: bool) -> ReshardReport:
        assert self._joined is not None
        (invitation, feed), control = self._joined, self._control
        if control is None:
            return feed.run(source, verify)
        self.is_torn, info = True, {"token": invitation.token, "verify": verify}
        reply = meanwhile(lambda: control.order("update_weights", update_info=info))
        try:
            report = feed.run(source, verify)
        except Exception:
            self._drop()
            with suppress(Exception):
                reply.result(invitation.seconds)
                room = door.room(self._trainer.store, invitation)
                self.is_torn = not all(peek(room, f"untouched/{rank}") for rank in self._workers)
                control.order("finish_weight_update")
            raise
        reply.result(invitation.seconds)
        control.order("finish_weight_update", weight_version=version)
        self.is_torn = False
        return report

    def _attempt(
        self, source: Bound, version: str | None, in_flight: InFlight, verify: bool
    ) -> tuple[ReshardReport, float]:
        control, began = self._control, time.perf_counter()
        try:
            with self._trainer.collective("Engines.update") as channel:
                with channel.together():
                    if control:
                        self._hold(control, in_flight)
                        control.order("start_weight_update")
                with channel.together():
                    try:
                        report = self._transfer(source, version, verify)
                    except BaseException:
                        self._drop()
                        raise
                    if control:
                        self._let_go(control)
        except Exception:
            self._drop()
            if control:
                with suppress(Exception):
                    control.bar() if self.is_torn else self._let_go(control)
            raise
        if self._may_sleep and self._joined:
            self._joined[1].release()
        return report, time.perf_counter() - began

    def update(
        self, source: Bound, version: str | None, in_flight: InFlight, verify: bool
    ) -> tuple[ReshardReport, float]:
        """Returns the transfer's report, and the seconds for which the engine was held."""
        if self._joined:
            try:
                return self._attempt(source, version, in_flight, verify)
            except Exception as error:
                # Workers that answer orders and are not on the connection have been restarted.
                with self._trainer.collective("Engines.update") as channel:
                    if not all(channel.gather(isinstance(error, Absent), bool)):
                        raise
        self.connect()
        return self._attempt(source, version, in_flight, verify)

    def close(self) -> None:
        was_joined = self._joined is not None
        self._drop()
        if was_joined and self._control:
            with suppress(Exception):
                self._control.order("shutdown_weight_transfer_engine")
