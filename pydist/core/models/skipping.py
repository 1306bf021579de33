"""Which tensors a user means to leave out."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydist.core.errors import PydistError
from pydist.core.models.wrappers import unwrapped


@dataclass(frozen=True, init=False)
class Skip:
    """The value of a `skip=` argument: shell-style patterns of tensors' names."""

    patterns: tuple[str, ...]

    def __init__(self, given: str | Iterable[str] = ()) -> None:
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        patterns = tuple(given) if is_many else (given,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise PydistError(f'skip must be patterns of names, such as "v_head.*", not {given!r}')
        object.__setattr__(self, "patterns", tuple(sorted(patterns)))

    def matches(self, name: str) -> bool:
        """A name counts with or without what wrappers such as DDP have put into it."""
        return any(
            spelling == pattern or fnmatchcase(spelling, pattern)
            for pattern in self.patterns
            for spelling in (name, unwrapped(name))
        )


def is_prediction_layer(name: str) -> bool:
    """Layers for multi-token prediction do not change what a model generates."""
    return "mtp" in name.split(".")
