"""The two errors that pydist raises, and help with wording them."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, TypeAlias

from pydantic import ValidationError

Destination: TypeAlias = Literal["untouched", "partial"]


class PydistError(ValueError):
    """Bad input. The message names the cause.

    Attributes:
        destination: From a sync: "untouched", or "partial" once writing has begun.
    """

    destination: Destination = "untouched"


class RankError(RuntimeError):
    """Another rank failed, died or stopped answering.

    Attributes:
        ranks: Those that are known to have failed. It is empty where nobody can tell.
        destination: From a sync: "untouched", or "partial" once writing has begun.
    """

    destination: Destination = "untouched"
    ranks: tuple[int, ...] = ()

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = tuple(sorted(ranks))


def some(items: Iterable[object], most: int = 6) -> str:
    """Join the first few items and count the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def repeated(items: Iterable[object]) -> list[object]:
    return [item for item, count in Counter(items).items() if count > 1]


def explain(error: ValidationError) -> str:
    """pydantic's first complaint, on one line."""
    first = error.errors()[0]
    where, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return f"{where}: {reason}" if where else reason
