"""`Feed`: `Engines` as a follower needs them, where no engine's trouble is the job's."""

from collections.abc import Sequence
from typing import NamedTuple

from pydist.serving.protocol.commands import InFlight, Owner, WeightVersion
from pydist.serving.protocol.problems import UpdateFailure
from pydist.serving.trainer.engines import Engines, update_servers
from pydist.serving.trainer.options import UpdateOptions, new_owner
from pydist.serving.trainer.reports import UpdateReport
from pydist.shell.timeouts import Timeout

__all__ = ["Feed", "FeedResult", "new_owner"]


class FeedResult(NamedTuple):
    """What `Feed.update` did. An engine that is not named here had the weights already."""

    updated: list[str]
    asleep: list[str]
    """The engines whose weights their user has put to sleep. They were left alone."""
    failures: dict[str, UpdateFailure]
    report: UpdateReport


class Feed:
    """Gives the weights of `engines` to any servers that are named. `engines` need have none.

    `owner` is the claim under which it commands them, and rank 0's counts. Unlike that of
    `Engines.add`, it never takes a server from a trainer that began later.
    """

    def __init__(self, engines: Engines, owner: Owner) -> None:
        self._engines = engines
        self.owner = owner

    def update(
        self,
        urls: Sequence[str],
        *,
        weights_id: str,
        version: WeightVersion,
        in_flight: InFlight = "wait",
        keep_kv_cache: bool = False,
        drain_timeout: Timeout | None = None,
        max_unavailable: int | None = None,
    ) -> FeedResult:
        """Collective. Update those of the servers that lack `weights_id`, and tell no other.

        No server is woken, and one that does not answer gets only a few seconds. This raises only
        for the follower's own weights, options or ranks.
        """
        options = UpdateOptions(
            version=version,
            in_flight=in_flight,
            keep_kv_cache=keep_kv_cache,
            drain_timeout=drain_timeout,
            max_unavailable=max_unavailable,
            weights_id=weights_id,
        )
        outcome, report = update_servers(self._engines, urls, self.owner, options)
        return FeedResult(outcome.updated, outcome.asleep, outcome.failures, report)
