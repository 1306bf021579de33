"""What the trainer's ranks do together, a step at a time, and what comes of each step."""

import re
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from pydist.core.errors import PydistError, RankError
from pydist.serving.protocol.commands import Command, CommandName, Status

T = TypeVar("T")


class UnfitError(PydistError, RankError):
    """An engine that this trainer's weights would make wrong, and that is left as it was.

    It is bad input, since the user can mend it. It is also one engine's failure, after which the
    others may have been updated. So handlers of either kind catch it.
    """


class WorkerName(NamedTuple):
    engine: str
    number: int
    commander: int
    """The trainer's rank that gives its engine orders."""


class Step(NamedTuple):
    """Each rank gives the orders for its own engines. All take part in a join, stage or write."""

    name: CommandName
    orders: Mapping[str, Command]
    connection: str = ""
    workers: Sequence[WorkerName] = ()
    """In a join: they follow the trainer's ranks on the connection, in this order."""
    in_haste: bool = False
    """Whether the user's patience has been used up on these engines."""


class Fault(NamedTuple):
    text: str
    is_bad_input: bool = False
    timed_out: bool = False
    engines: tuple[str, ...] = ()
    """Those that are known to be at the root of it."""
    is_the_trainers: bool = False
    """Whether its weights were refused, as they would be for any engine."""
    is_unfit: bool = False
    """Whether it is an `UnfitError`."""


class Outcome(NamedTuple):
    """One rank's. Every rank is given those of all, each by the lowest rank that had it."""

    replies: Mapping[str, Status | Fault]
    fault: Fault | None = None
    """Of this rank's own part in a join or a write."""


Steps: TypeAlias = Generator[Step, Mapping[int, Outcome], T]

_RANKS = re.compile(r"\branks? (\d+(?:(?:, | and )\d+(?! more))*)")


def in_users_terms(text: str, trainer_size: int, workers: Sequence[WorkerName]) -> str:
    """A message about the ranks of a connection, whose numbers no user knows."""

    def name(number: re.Match[str]) -> str:
        if (rank := int(number[0])) < trainer_size:
            return f"rank {rank} of the trainer"
        found = workers[rank - trainer_size :][:1]
        return f"worker {found[0].number} of {found[0].engine}" if found else f"rank {rank}"

    return _RANKS.sub(lambda ranks: re.sub(r"\d+", name, ranks[1]), text)
