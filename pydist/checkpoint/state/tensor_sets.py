"""Sets of a module's logical tensors, in a form that is small enough to vote on.

Every rank numbers a layout's tensors alike. A set such as "those that have this moment" is a few
ranges of those numbers, where its names would be megabytes for a mixture of experts.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from pydist.core.geometry.views import Ints

TensorSet: TypeAlias = tuple[tuple[int, int], ...]
"""Half-open ranges of logical tensors' numbers, in rising order."""


def tensor_set(numbers: Iterable[Ints]) -> TensorSet:
    """The set that has the numbers in all those arrays."""
    ordered = np.sort(np.concatenate([np.empty(0, np.int64), *numbers]))
    if not len(ordered):
        return ()
    gaps = np.flatnonzero(np.diff(ordered) > 1)
    begins = ordered[np.append(0, gaps + 1)]
    ends = ordered[np.append(gaps, -1)] + 1
    return tuple(zip(begins.tolist(), ends.tolist(), strict=True))


def numbers_in(tensors: TensorSet) -> Ints:
    """The inverse of `tensor_set`."""
    return np.concatenate([np.empty(0, np.int64), *(np.arange(*bounds) for bounds in tensors)])
