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
    step = ceil_div(size, parts)
    return min(size, index * step), min(size, (index + 1) * step)


def even_sizes(size: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [size // parts + (index < size % parts) for index in range(parts)]


def _exact(weights: Iterable[float]) -> list[int]:
    """Integers in the same proportions, so that no rounding can move a bound."""
    ratios = []
    for weight in weights:
        if not 0 <= weight < math.inf:
            raise PydistError(f"weights must be finite and not negative, but one is {weight}")
        ratios.append((int(weight), 1) if weight % 1 == 0 else float(weight).as_integer_ratio())
    scale = max((denominator for _, denominator in ratios), default=1)
    return [numerator * (scale // denominator) for numerator, denominator in ratios]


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
    sums = [0, *accumulate(_exact(at_most(weights, MAX_BOXES, "weights")))]
    count = len(sums) - 1

    def fill(limit: int) -> tuple[int, ...]:
        bounds = [0]
        for later in reversed(range(parts)):
            fits = bisect_right(sums, sums[bounds[-1]] + limit) - 1
            bounds.append(min(fits, max(count - later, bounds[-1] + 1)))
        return tuple(bounds)

    low, high = 0, sums[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fill(middle)[-1] == count else (middle + 1, high)
    return fill(low)
