"""Ways to cut a sequence into consecutive parts."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from pydist.core.errors import PydistError
from pydist.core.limits import MAX_BOXES, MAX_RANKS
from pydist.core.values import as_int, at_most


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def chunk(size: int, parts: int, index: int) -> tuple[int, int]:
    """The interval that `torch.chunk` gives part `index`. The last parts may be empty."""
    chunk_size = ceil_div(size, parts)
    return min(size, index * chunk_size), min(size, (index + 1) * chunk_size)


def even_sizes(size: int, parts: int) -> list[int]:
    """The sizes of `parts` parts of `size` that differ by at most one, the larger ones first."""
    smaller, remainder = divmod(size, parts)
    return [smaller + 1 if index < remainder else smaller for index in range(parts)]


def _as_integers(weights: Iterable[float]) -> list[int]:
    """Integers in the same proportions as `weights`, so that no rounding can move a bound."""
    ratios = []
    for weight in weights:
        if not 0 <= weight < math.inf:
            raise PydistError(f"weights must be finite and not negative, but one is {weight}")
        if weight % 1 == 0:
            ratios.append((int(weight), 1))
        else:
            ratios.append(float(weight).as_integer_ratio())
    # A float's denominator is a power of two, so the largest is a multiple of all the others.
    scale = max((denominator for _, denominator in ratios), default=1)
    return [numerator * (scale // denominator) for numerator, denominator in ratios]


def _fill_greedily(prefix_sums: list[int], parts: int, capacity: int) -> tuple[int, ...]:
    """The bounds if each part takes as many items as fit `capacity`. Items may be left over."""
    item_count = len(prefix_sums) - 1
    bounds = [0]
    for later_parts in reversed(range(parts)):
        begin = bounds[-1]
        last_that_fits = bisect_right(prefix_sums, prefix_sums[begin] + capacity) - 1
        # Leave an item for each later part, unless that would leave none for this part.
        last_allowed = max(item_count - later_parts, begin + 1)
        bounds.append(min(last_that_fits, last_allowed))
    return tuple(bounds)


def partition_balanced(weights: Iterable[float], parts: int) -> tuple[int, ...]:
    """The `parts + 1` bounds of consecutive parts whose largest sum is the least possible.

    Args:
        weights: One for each item, in order.
        parts: How many. None is empty unless there are fewer weights than parts.

    Raises:
        PydistError: A weight is negative or not finite, or `parts` is less than 1.

    Example:
        >>> pydist.partition_balanced([5, 1, 1, 3], 2)
        (0, 1, 4)
    """
    if as_int(parts, "parts", least=1) > MAX_RANKS:
        raise PydistError(f"parts={parts} is over the limit of {MAX_RANKS}")
    exact_weights = _as_integers(at_most(weights, MAX_BOXES, "weights"))
    prefix_sums = [0, *accumulate(exact_weights)]

    # Bisect for the least capacity at which no item is left over.
    low, high = 0, prefix_sums[-1]
    while low < high:
        capacity = (low + high) // 2
        bounds = _fill_greedily(prefix_sums, parts, capacity)
        if bounds[-1] == len(exact_weights):
            high = capacity
        else:
            low = capacity + 1
    return _fill_greedily(prefix_sums, parts, low)
