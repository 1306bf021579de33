"""A model's tensors, listed and numbered. Arrays hold a logical tensor as its number here."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from pydist.core.errors import PydistError, some
from pydist.core.models.families.roles import Role
from pydist.core.values import FrozenMap


class Logical(NamedTuple):
    """One whole tensor of a model."""

    name: str
    shape: tuple[int, ...]
    layer: int
    """-1 before the first layer, and the number of layers after the last."""
    split_dim: int | None
    """The dim that tensor parallelism cuts."""
    role: Role | None = None
    expert: int | None = None
    transposed: bool = False
    """Whether it is stored as (in, out)."""


class Catalog:
    """What the code reads of a `ModelSpec`. Get it with `catalog_of`."""

    def __init__(self, tensors: Iterable[Logical], tied: Mapping[str, str]) -> None:
        self.tensors = tuple(tensors)
        """In forward order, aliases included."""
        aliases = set(tied)
        self.shapes = FrozenMap({t.name: t.shape for t in self.tensors if t.name not in aliases})
        self.names = tuple(self.shapes)
        """By number."""
        self.ids = {name: number for number, name in enumerate(self.names)}
        """Each name's number. An alias has its target's."""
        self.ids |= {alias: self.ids[target] for alias, target in tied.items()}
        self.ndim = max([1, *map(len, self.shapes.values())])
        """Arrays pad every shape with leading ones to this many dims."""

    def matching(self, pattern: str, what: str) -> list[str]:
        """The name that equals a pattern, or else those that match it as in a shell. Some must."""
        if pattern in self.ids:
            return [pattern]
        if found := [name for name in self.ids if fnmatchcase(name, pattern)]:
            return found
        raise PydistError(
            f"the pattern {pattern!r} in {what} matches no tensor; "
            f"patterns match whole logical names, such as {some(self.ids, 3)}"
        )

    def dtypes_from(self, patterns: Mapping[str, str]) -> dict[int, str]:
        """The dtypes that patterns give to tensors, by number. A later pattern wins."""
        return {
            self.ids[name]: dtype
            for pattern, dtype in patterns.items()
            for name in self.matching(pattern, "dtypes")
        }
