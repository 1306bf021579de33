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
    """Refuse more intervals than the limit, before memory is spent on them."""
    if count > MAX_INTERVALS:
        raise PydistError(f"there are {count} intervals, over the limit of 2^28")


def as_pairs(intervals: Intervals) -> Ints:
    """The intervals as a contiguous int64 array of shape (N, 2), without a copy if possible."""
    if isinstance(intervals, Sequence):
        check_count(len(intervals))
    to_cpu = getattr(intervals, "cpu", None)  # A tensor may be on a GPU.
    try:
        pairs = np.asarray(to_cpu() if to_cpu else intervals)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PydistError(f"intervals must be pairs of integers: {error}") from error
    if pairs.shape in ((0,), (0, 2)):
        return np.empty((0, 2), np.int64)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise PydistError(f"intervals must have shape (N, 2), not {pairs.shape}")
    check_count(len(pairs))
    are_integers = pairs.dtype.kind in "iu"
    overflows = pairs.dtype == np.uint64 and pairs.max() >> np.uint64(63)
    if not are_integers or overflows:
        raise PydistError(f"intervals must be integers that fit int64, but these are {pairs.dtype}")
    return np.require(pairs, np.int64, ["C_CONTIGUOUS", "ALIGNED"])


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
    begins, ends = merged[np.argsort(merged[:, 0])].T
    return bool(np.array_equal(begins[1:], ends[:-1]))
