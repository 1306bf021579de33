"""The trainer's side of a connection: to some servers, or to the LLMs that its ranks hold.

A site has a connection of its own, so its failure leaves the others alone. Every method but `close`
is collective among the trainer's ranks, and raises on all of them or on none.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from pydist.core.errors import RankError
from pydist.core.layouts.layout import Layout
from pydist.core.planning.report import ReshardReport
from pydist.engines import door
from pydist.engines.controls import InFlight, Outline
from pydist.engines.feed import Absent, Feed
from pydist.engines.member import Member, at_once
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


def survey(channel: Channel, members: Sequence[Member]) -> int:
    """Learn what they are now, and number their workers after the trainer. Returns the total."""
    with channel.together() as ballot:
        outlines = dict[Member, Outline]()
        at_once(members, lambda x: x.control and outlines.setdefault(x, x.control.outline()))
        ours = [(i, channel.rank, outlines[x]) for i, x in enumerate(members) if x.control]
        ballot.vote("engines", ours)
    size = channel.size
    for index, rank, outline in sorted(
        row for rows in ballot.values("engines", list[tuple[int, int, Outline]]) for row in rows
    ):
        if rank == 0 or outline.may_sleep:
            members[index].outline = outline
        if rank == channel.rank:
            members[index].workers = range(size, size + outline.workers)
        size += outline.workers
    return size


class Site:
    def __init__(self, members: Sequence[Member], trainer: Trainer) -> None:
        self.members, self._trainer = members, trainer
        self._ours = [member for member in members if member.control]
        self._cleanup = ExitStack()
        self._joined: tuple[door.Invitation, Feed] | None = None
        self.has_met = False
        """Whether the last try to connect succeeded."""

    def _drop(self) -> None:
        self._joined = None
        self._cleanup.close()

    def _invite(self, channel: Channel) -> door.Invitation:
        trainer, size = self._trainer, survey(channel, self.members)
        with channel.together() as ballot:
            at_once(self._ours, Member.wake)
            ballot.vote("token", secrets.token_hex(16))
        place = trainer.store.host, trainer.store.port, ballot.values("token", str)[0], size
        return door.Invitation(*place, trainer.timeout.total_seconds(), trainer.staging_bytes)

    def _await_workers(self, invitation: door.Invitation, replies: list[Future[None]]) -> None:
        room = door.room(self._trainer.store, invitation)
        keys = [f"here/{rank}" for member in self._ours for rank in member.workers]
        for _ in polling(time.monotonic() + invitation.seconds):
            if not keys or room.check(keys):
                return
            if [reply.result() for reply in replies if reply.done()]:
                break
        raise RankError(
            f"its workers did not reach {invitation.address}:{invitation.port}; see its log, and "
            "give an address= and port= that they can reach"
        )

    def connect(self) -> None:
        trainer, replies, self.has_met = self._trainer, list[Future[None]](), False
        try:
            with trainer.collective("connect_engines") as channel:
                invitation = self._invite(channel)
                with channel.together():
                    for member in self._ours:
                        info = invitation._replace(first=member.workers.start)._asdict()
                        order = partial(member.order, "init_weight_transfer_engine", init_info=info)
                        replies.append(meanwhile(order))
                    # An LLM takes one call at a time. Closing the connection ends this one.
                    self._cleanup.callback(wait, replies, invitation.seconds)
                    self._await_workers(invitation, replies)
                with channel.together():
                    room = door.room(trainer.store, invitation)
                    connection = door.enter(room, invitation, channel.rank)
                    self._cleanup.callback(connection.close)
                    feed = Feed(connection, invitation, trainer.layout, None)
                    self._cleanup.callback(feed.close)
                    for reply in replies:
                        reply.result(invitation.seconds)
                    at_once(self._ours, lambda x: x.take_over([feed.states[r] for r in x.workers]))
        except BaseException:
            self._drop()
            raise
        self._joined, self.has_met = (invitation, feed), True

    def _transfer(self, source: Bound, version: str | None, verify: bool) -> ReshardReport:
        assert self._joined is not None
        invitation, feed = self._joined
        info, replies = {"token": invitation.token, "verify": verify}, dict[Member, Future[None]]()
        for member in self._ours:
            member.is_torn = True
            replies[member] = meanwhile(partial(member.order, "update_weights", update_info=info))

        def abandon(member: Member) -> None:
            replies[member].result(invitation.seconds)
            room = door.room(self._trainer.store, invitation)
            member.is_torn = not all(peek(room, f"untouched/{rank}") for rank in member.workers)
            member.order("finish_weight_update")

        def finish(member: Member) -> None:
            replies[member].result(invitation.seconds)
            member.order("finish_weight_update", weight_version=version)
            member.is_torn = False
            member.let_go()

        try:
            report = feed.run(source, verify)
        except Exception:
            self._drop()
            with suppress(Exception):
                at_once(self._ours, abandon)
            raise
        at_once(self._ours, finish)
        return report

    def _attempt(
        self, source: Bound, version: str | None, in_flight: InFlight, verify: bool
    ) -> ReshardReport:
        try:
            with self._trainer.collective("Engines.update") as channel:
                with channel.together():
                    at_once(self._ours, lambda member: member.hold(in_flight))
                with channel.together():
                    try:
                        report = self._transfer(source, version, verify)
                    except BaseException:
                        self._drop()
                        raise
        except Exception:
            self._drop()
            raise
        if self._joined and any(member.outline.may_sleep for member in self.members):
            self._joined[1].release()
        return report

    def update(
        self, source: Bound, version: str | None, in_flight: InFlight, verify: bool
    ) -> ReshardReport:
        """After an error its members may still be held, until they are updated or given up."""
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
        with suppress(Exception):
            if was_joined:
                at_once(self._ours, lambda member: member.order("shutdown_weight_transfer_engine"))
