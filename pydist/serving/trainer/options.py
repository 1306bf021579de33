"""The options of `connect_engines` and of one update, and the times that follow from them."""

import math
import os
import socket
import time
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import Any, NamedTuple, Self, get_args

import torch.distributed as dist

from pydist.core.errors import PydistError
from pydist.core.values import as_int
from pydist.serving.protocol.commands import (
    Command,
    InFlight,
    Owner,
    WeightVersion,
    checked_version,
)
from pydist.serving.protocol.rollout import Manner
from pydist.serving.protocol.steps import Patience
from pydist.shell.timeouts import Timeout

_MOST_SPARE_SECONDS = 4.0
_MOST_BRIEF_SECONDS = 5.0
_MOST_LEASE_SECONDS = 30.0
_MOST_REPLY_SECONDS = 1.0
_MOST_DRAIN_SECONDS = 1e6


def new_owner() -> Owner:
    """A claim to engines, made by this process now."""
    return Owner(time.time_ns(), f"process {os.getpid()} on {socket.gethostname()}")


@dataclass(frozen=True)
class TrainerOptions:
    """The options of `connect_engines`, and where workers meet it. All ranks have the same."""

    store: dist.TCPStore
    secret: str = field(repr=False)
    """The key from which each connection's token is derived."""
    staging_bytes: int
    keep_mapped: bool
    delta: bool
    timeout: timedelta
    allow_different: tuple[str, ...]
    allow_adapters: tuple[str, ...]
    adapter: str = ""
    """The name under which engines serve the trainer's LoRA adapter, or "" for the base model."""
    may_grow_staging: bool = False

    @property
    def spare_seconds(self) -> float:
        """The part of `timeout` that is kept for finding out what went wrong."""
        return min(0.35 * self.timeout.total_seconds(), _MOST_SPARE_SECONDS)

    @property
    def connection_seconds(self) -> float:
        """The rest of `timeout`, which is how long a wait on a connection may last."""
        return self.timeout.total_seconds() - self.spare_seconds

    def reply_seconds(self, patience: Patience) -> float:
        """How long a reply may take, so that a stall is an error within `timeout`."""
        if patience == "none":
            # Only the spare time is left, and later steps need some of it.
            return self.spare_seconds / 6
        brief_seconds = min(self.timeout.total_seconds() / 3, _MOST_BRIEF_SECONDS)
        full_seconds = self.timeout.total_seconds() - self.spare_seconds / 3
        if patience == "rest":
            return full_seconds - brief_seconds
        return brief_seconds if patience == "brief" else full_seconds

    @property
    def lease_seconds(self) -> float:
        """How long an engine stays paused without a word from the trainer."""
        return min(self.timeout.total_seconds() / 2, _MOST_LEASE_SECONDS)


def _drain_seconds(drain_timeout: Timeout) -> float:
    seconds: Any = drain_timeout
    if isinstance(drain_timeout, timedelta):
        seconds = drain_timeout.total_seconds()
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not is_number or not 0 <= seconds < math.inf:
        raise PydistError(
            "drain_timeout must be a finite number of seconds from 0 up, or a timedelta, "
            f"not {drain_timeout!r:.60}"
        )
    return float(min(seconds, _MOST_DRAIN_SECONDS))


class UpdateOptions(NamedTuple):
    """The arguments of `update` and `start`, as the user gave them until they are `checked`."""

    version: WeightVersion = None
    in_flight: InFlight = "wait"
    verify: bool = False
    keep_kv_cache: bool = False
    drain_timeout: Timeout | None = None
    max_unavailable: int | None = None
    weights_id: str = ""
    """Only a follower has a name for its weights. It wakes no engine, and waits little for one."""

    def checked(self) -> Self:
        """The same options as plain values. Raises if one is bad, or two do not go together."""
        in_flight = self.in_flight
        modes = get_args(InFlight)
        if in_flight not in modes:
            raise PydistError(f"in_flight must be one of {modes}, not {in_flight!r}")
        if self.keep_kv_cache not in (True, False):
            raise PydistError(f"keep_kv_cache must be a bool, not {self.keep_kv_cache!r:.60}")
        if self.keep_kv_cache and in_flight != "keep":
            raise PydistError(
                f"keep_kv_cache is for requests that go on, and with in_flight={in_flight!r} none "
                "does; pass in_flight='keep' too"
            )
        if self.drain_timeout is not None and in_flight != "wait":
            raise PydistError(
                f"drain_timeout limits the wait for running requests, and in_flight={in_flight!r} "
                "does not wait; leave one of the two out"
            )

        drain_timeout = None if self.drain_timeout is None else _drain_seconds(self.drain_timeout)
        max_unavailable = self.max_unavailable
        if max_unavailable is not None:
            max_unavailable = as_int(max_unavailable, "max_unavailable", least=1)
        return self._replace(
            version=checked_version(self.version),
            verify=bool(self.verify),
            keep_kv_cache=bool(self.keep_kv_cache),
            drain_timeout=drain_timeout,
            max_unavailable=max_unavailable,
        )

    def described(self) -> str:
        """All but the version, for the ranks to compare."""
        names = ("in_flight", "verify", "keep_kv_cache", "drain_timeout", "max_unavailable")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def template(self, trainer: TrainerOptions) -> Command:
        """The fields that all the update's commands share."""
        drain_seconds = None if self.drain_timeout is None else _drain_seconds(self.drain_timeout)
        return Command(
            name="status",
            version=self.version,
            weights_id=self.weights_id,
            wakes=not self.weights_id,
            in_flight=self.in_flight,
            keep_kv_cache=self.keep_kv_cache,
            verify=self.verify,
            drain_seconds=drain_seconds,
            pause_seconds=trainer.connection_seconds + (drain_seconds or 0),
            reply_seconds=min(trainer.lease_seconds / 4, _MOST_REPLY_SECONDS),
            lease_seconds=trainer.lease_seconds,
        )

    def manner(self, trainer: TrainerOptions) -> Manner:
        is_followers = bool(self.weights_id)
        return Manner(
            stages=trainer.delta,
            max_unavailable=self.max_unavailable,
            waits_for_silent=not is_followers,
            claims_current=is_followers,
        )
