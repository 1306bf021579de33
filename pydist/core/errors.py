"""The two errors that pydist raises, and help with wording them."""

from collections.abc import Iterable


class PydistError(ValueError):
    """Bad input. The message names the cause."""


class RankError(RuntimeError):
    """Another rank failed, died or stopped answering."""


def some(items: Iterable[object], most: int = 6) -> str:
    """Join the first few items and count the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
