"""What passes between the coordinator and the driver: steps to take, and their outcomes."""

import re
from collections.abc import Generator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from pydist.core.errors import PydistError, RankError
from pydist.serving.protocol.commands import Command, CommandName, Status

T = TypeVar("T")


Patience: TypeAlias = Literal["full", "brief", "rest", "none"]
"""How long a step waits for replies.

    full    The user's timeout.
    brief   A few seconds, since other engines are waiting. A late engine is asked again after them.
    rest    What a brief wait has left of the timeout.
    none    A moment, since the timeout is used up.
"""


class UnfitError(PydistError, RankError):
    """An engine that this trainer's weights would make wrong, and that is left as it was.

    It is bad input, since the user can mend it. It is also one engine's failure, after which the
    others may have been updated. So handlers of either kind catch it.
    """


class WorkerId(NamedTuple):
    """One worker of one engine."""

    engine: str
    number: int
    commander: int
    """The trainer's rank that sends commands to the worker's engine."""


class CommandStep(NamedTuple):
    """One kind of command, sent to some engines at once.

    Each of the trainer's ranks sends the commands for the engines that it has clients of. In a
    join, a stage, a write or a verify, all ranks also take part on the connection.
    """

    name: CommandName
    commands: Mapping[str, Command]
    """By engine."""
    connection: str = ""
    workers: Sequence[WorkerId] = ()
    """In a join: the workers, in the order in which they follow the trainer's ranks."""
    patience: Patience = "full"


class StepFault(NamedTuple):
    """An error in a step, as plain data that can be sent to the other ranks."""

    text: str
    is_bad_input: bool = False
    timed_out: bool = False
    engines: tuple[str, ...] = ()
    """The engines that are known to be at the root of the error."""
    is_the_trainers: bool = False
    """Whether the trainer's weights were refused, as they would be for any engine."""
    is_unfit: bool = False
    """Whether the error was an `UnfitError`."""
    is_superseded: bool = False
    """Whether the engine has a newer owner, and so takes no command of this trainer's."""


class Difference(NamedTuple):
    """Why an engine cannot be said to hold the trainer's weights."""

    engine: str
    text: str
    is_certain: bool
    """Whether a tensor is known to differ. If not, `text` says why it cannot be compared."""


class StepOutcome(NamedTuple):
    """What one of the trainer's ranks saw of a step."""

    replies: Mapping[str, Status | StepFault]
    """By engine: its status, or why it gave none."""
    fault: StepFault | None = None
    """The failure of this rank's own part on the connection."""
    differences: tuple[Difference, ...] = ()
    """What a verify has found."""


Procedure: TypeAlias = Generator[CommandStep, Mapping[int, StepOutcome], T]
"""A generator that yields steps, and is sent the outcomes of all ranks after each.

Ranks with equal outcomes are listed once, under the lowest of them.
"""

_RANKS = re.compile(r"\branks? (\d+(?:(?:, | and )\d+(?! more))*)")
"""As in "rank 2", "ranks 1 and 3", or the start of "rank 2, 4 and 9 more"."""


def in_users_terms(text: str, trainer_size: int, workers: Sequence[WorkerId]) -> str:
    """Replace a connection's rank numbers in a message, which no user knows, with names."""

    def name_of(number: re.Match[str]) -> str:
        rank = int(number[0])
        if rank < trainer_size:
            return f"rank {rank} of the trainer"
        if rank - trainer_size >= len(workers):
            return f"rank {rank}"
        worker = workers[rank - trainer_size]
        return f"worker {worker.number} of {worker.engine}"

    return _RANKS.sub(lambda ranks: re.sub(r"\d+", name_of, ranks[1]), text)
