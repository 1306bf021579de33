"""Weights that torchao wraps for training in low precision.

Such a wrapper holds the real weight, which the optimizer steps. It quantises that only on the way
into a product or a gather, so pydist reads and writes the weight inside. A tensor class that holds
codes in place of a weight is not among these, and is refused when it is bound.
"""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydist.integrations.torch.compat import PRECOMPUTED_SCALE, TORCHAO, WEIGHT_WRAPPERS


def is_in_use() -> bool:
    """Whether this process has imported torchao."""
    return "torchao" in sys.modules


@cache
def _inner_attribute(kind: type) -> str | None:
    """The attribute in which a class of wrapper has its weight. None for any other class."""
    for base in kind.__mro__:
        attribute = WEIGHT_WRAPPERS.get(f"{base.__module__}:{base.__name__}")
        if attribute:
            return attribute
    return None


def inner_weight(value: Any) -> Any:
    """The weight inside one of the wrappers. Any other value is returned as it is."""
    attribute = _inner_attribute(value.__class__)
    return value if attribute is None else TORCHAO.read(value, attribute)


def forget_scales(values: Iterable[Any]) -> None:
    """Drop the float8 scales that were worked out from weights which have since been written.

    The next gather works each out for itself. That is collective, so every rank must drop the same.
    """
    for value in values:
        if type(value).__name__ == "WeightWithDynamicFloat8CastTensor":
            TORCHAO.require(PRECOMPUTED_SCALE)
            value._precomputed_scale = None
