"""The two errors that pydist raises, and helpers for their messages."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

if TYPE_CHECKING:
    from pydantic import ValidationError

Destination: TypeAlias = Literal["untouched", "partial"]
"""The state in which a failed sync has left the tensors that it was to write."""


class PydistError(ValueError):
    """Bad input. The message names the cause.

    Attributes:
        destination: From a sync: "untouched", or "partial" once writing has begun.
    """

    destination: Destination = "untouched"


class RankError(RuntimeError):
    """Another rank failed, died or stopped answering.

    Attributes:
        ranks: The ranks that are known to have failed. Empty if that cannot be told.
        timed_out: Whether a wait ran out, as opposed to a rank dying or raising an error.
        destination: From a sync: "untouched", or "partial" once writing has begun.
    """

    destination: Destination = "untouched"
    ranks: tuple[int, ...] = ()
    timed_out: bool = False

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = tuple(sorted(ranks))

    @classmethod
    def timeout(cls, message: str, *, ranks: Iterable[int] = ()) -> Self:
        """The error for a wait that ran out.

        Args:
            message: What was waited for.
            ranks: The ranks that did not answer, if they are known.

        Example:
            >>> pydist.RankError.timeout("rank 1 did not answer in time", ranks=[1]).timed_out
            True
        """
        error = cls(message, ranks=ranks)
        error.timed_out = True
        return error


def abbreviate(items: Iterable[object], most: int = 6) -> str:
    """List the first `most` items and count the rest, as in "a, b and 3 more"."""
    words = [str(item) for item in items]
    listed = ", ".join(words[:most])
    if len(words) > most:
        return f"{listed} and {len(words) - most} more"
    return listed


def repeated(items: Iterable[object]) -> list[object]:
    """The items that occur more than once."""
    return [item for item, count in Counter(items).items() if count > 1]


def explain(error: "ValidationError") -> str:
    """The first fault that pydantic found, on one line: the field's path, and the reason."""
    fault = error.errors()[0]
    path = ".".join(map(str, fault["loc"]))
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{path}: {reason}" if path else reason
