"""Keeps what has been worked out from a frozen value with that value, for the next call.

A mixture of experts has tens of thousands of tensors, and a run saves the same model again and
again. So a pure function that goes over every tensor keeps its last few results. They live in its
first argument, the *owner*, and go when that does.

A result is shared by all who get it, so nobody may change it. Neither it nor a key may hold a
tensor or a module, which it would keep alive.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Set
from functools import partial, wraps
from typing import Any, TypeVar, cast

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_KEPT_RESULTS = 4
"""Enough for a model and the moments of its optimizer."""


def _snapshot(argument: object) -> object:
    """An argument as it is now. A mapping's order counts, since it numbers a model's tensors."""
    if isinstance(argument, Mapping):
        return list(argument), list(argument.values())
    if isinstance(argument, Set):
        return frozenset(argument)
    return tuple(argument) if isinstance(argument, list) else argument


def recall(owner: object, topic: Hashable, key: object, work_out: Callable[[], T]) -> T:
    """The result that `owner` has kept on a topic for an equal key, or else a new one."""
    by_topic = vars(owner).setdefault("_remembered", {})
    results: deque[tuple[object, T]] = by_topic.setdefault(topic, deque(maxlen=_KEPT_RESULTS))
    for known_key, result in tuple(results):  # A copy, as a background save may add one.
        if known_key == key:
            return result
    result = work_out()
    results.appendleft((key, result))
    return result


def remembered(function: Function) -> Function:
    """Have a pure function's first argument keep its results. The others are compared by `==`."""

    @wraps(function)
    def recalling(owner: object, *arguments: object, **options: object) -> object:
        key = list(map(_snapshot, arguments)), options
        return recall(owner, function, key, partial(function, owner, *arguments, **options))

    return cast(Function, recalling)
