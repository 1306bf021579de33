"""The mean of several ranks' metrics, and their keys as plain data."""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)


def weighted_means(reports: Sequence[tuple[Mapping[Key, float], float]]) -> dict[Key, float]:
    """Each key's mean over the reports that have it, weighted by their counts; NaN if all are 0."""
    means = {}
    for key in dict.fromkeys(key for values, _ in reports for key in values):
        counted = [(values[key], count) for values, count in reports if count and key in values]
        total = sum(count for _, count in counted)
        means[key] = sum(value * count for value, count in counted) / total if total else math.nan
    return means


def _plain(key: object) -> object:
    if isinstance(key, tuple):
        return [_plain(part) for part in key]
    if isinstance(key, Real) and math.isfinite(key):
        return float(key) if key % 1 else math.floor(key)
    return key if key is None or isinstance(key, str) else {"object": repr(key)}


def key_text(key: object) -> str:
    """Equal for equal keys. What is no string, number or tuple goes by its `repr`."""
    return json.dumps(_plain(key))


def key_from(text: str) -> Any:
    """For a key that only other ranks have."""

    def key(plain: Any) -> object:
        if isinstance(plain, dict):
            return str(plain.get("object"))
        return tuple(map(key, plain)) if isinstance(plain, list) else plain

    return key(json.loads(text))
