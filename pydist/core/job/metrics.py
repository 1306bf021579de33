"""The mean of several ranks' metrics."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def weighted_means(reports: Sequence[tuple[Mapping[Key, float], float]]) -> dict[Key, float]:
    """Each key's mean over the reports that have it, weighted by their counts; NaN if all are 0."""
    means = {}
    for key in dict.fromkeys(key for values, _ in reports for key in values):
        counted = [(values[key], count) for values, count in reports if count and key in values]
        total = sum(count for _, count in counted)
        means[key] = sum(value * count for value, count in counted) / total if total else math.nan
    return means
