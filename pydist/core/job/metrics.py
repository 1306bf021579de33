"""The mean of several ranks' metrics.

A metric's key may be any hashable value, but ranks exchange only JSON. So a key travels as the text
that `key_text` gives.
"""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)


def weighted_means(reports: Sequence[tuple[Mapping[K, float], float]]) -> dict[K, float]:
    """Each key's mean over the reports that have it. A report is a rank's metrics and its weight.

    The mean is NaN if all those reports have a weight of zero.
    """
    keys = dict.fromkeys(key for metrics, _ in reports for key in metrics)
    means = {}
    for key in keys:
        # A report of weight zero is left out, since its value may well be NaN.
        terms = [(metrics[key], weight) for metrics, weight in reports if weight and key in metrics]
        total_weight = sum(weight for _, weight in terms)
        weighted_sum = sum(value * weight for value, weight in terms)
        means[key] = weighted_sum / total_weight if total_weight else math.nan
    return means


def key_text(key: object) -> str:
    """A key as JSON, equal for equal keys. What is no string, number or tuple goes by `repr`."""
    return json.dumps(_key_to_json(key))


def key_from(text: str) -> Any:
    """Undo `key_text`, for a key that only other ranks have. An object comes back as its `repr`."""
    return _key_from_json(json.loads(text))


def _key_to_json(key: object) -> object:
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    if isinstance(key, Real) and math.isfinite(key):
        # 1, 1.0 and True are one key in a dict, so they must have one text.
        return float(key) if key % 1 else math.floor(key)
    if key is None or isinstance(key, str):
        return key
    return {"object": repr(key)}


def _key_from_json(stored: Any) -> object:
    if isinstance(stored, dict):
        return str(stored.get("object"))
    if isinstance(stored, list):
        return tuple(map(_key_from_json, stored))
    return stored
