"""Lists of half-open intervals, in elements. Their order is the order of the packed data."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from pydist import _native
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints
from pydist.core.limits import MAX_INTERVALS


class _Array(Protocol):
    def __array__(self) -> Any: ...


Intervals: TypeAlias = Sequence[Sequence[int]] | _Array
"""A list of pairs, a numpy array, a tensor or an `IntervalTable`."""


def check_count(count: int) -> None:
    if count > MAX_INTERVALS:
        raise PydistError(f"there are {count} intervals, over the limit of 2^28")


def as_pairs(intervals: Intervals) -> Ints:
    """The intervals as a contiguous int64 array of shape (N, 2), without a copy if possible."""
    check_count(len(intervals) if isinstance(intervals, Sequence) else 0)
    on_host = getattr(intervals, "cpu", None)
    try:
        pairs = np.asarray(on_host() if on_host else intervals)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PydistError(f"intervals must be pairs of integers: {error}") from error
    if pairs.shape in ((0,), (0, 2)):
        return np.empty((0, 2), np.int64)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise PydistError(f"intervals must have shape (N, 2), not {pairs.shape}")
    check_count(len(pairs))
    if pairs.dtype.kind not in "iu" or (pairs.dtype == np.uint64 and pairs.max() >> np.uint64(63)):
        raise PydistError(f"intervals must be integers that fit int64, but these are {pairs.dtype}")
    return np.require(pairs, np.int64, ["C", "A"])


def merge_intervals(intervals: Intervals) -> Ints:
    """Join each interval to the one before it where they touch, and drop empty ones.

    Never reorders. Returns an int64 array of shape (N, 2).

    Args:
        intervals: Half-open pairs: a list, a numpy array, a tensor or an `IntervalTable`.

    Raises:
        PydistError: They are not pairs of integers, or one ends before it begins.

    Example:
        >>> pydist.merge_intervals([(4, 6), (6, 9), (0, 2)]).tolist()
        [[4, 9], [0, 2]]
    """
    pairs = as_pairs(intervals)
    merged = np.empty(pairs.shape, np.int64)
    count = _native.merge(pairs, merged)
    # A short result should not keep the long buffer alive.
    return merged[:count] if 8 * count > len(merged) else merged[:count].copy()


def are_intervals_contiguous(intervals: Intervals) -> bool:
    """Whether intervals, in any order, form one range with no gap and no overlap.

    Args:
        intervals: As for `merge_intervals`. An empty list counts as contiguous.

    Raises:
        PydistError: Where `merge_intervals` would.

    Example:
        >>> pydist.are_intervals_contiguous([(4, 6), (1, 4)])
        True
    """
    merged = merge_intervals(intervals)
    merged = merged[np.argsort(merged[:, 0])]
    return bool(np.array_equal(merged[1:, 0], merged[:-1, 1]))
