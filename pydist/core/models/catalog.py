"""A model's tensors, listed and numbered. Arrays hold a logical tensor as its number here."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from pydist.core.errors import PydistError, some
from pydist.core.models.families.roles import Role
from pydist.core.models.names import plain_names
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

    def __init__(
        self,
        tensors: Iterable[Logical],
        tied: Mapping[str, str],
        made_of: Mapping[str, Iterable[int]],
    ) -> None:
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
        self.live = {
            name: [self.names[number] for number in dict.fromkeys(numbers) if number >= 0]
            for name, numbers in made_of.items()
        }
        """For a converted model, the logical tensors in each live one."""

    @cached_property
    def unwrapped(self) -> dict[str, str]:
        """Names with a `module` in them, by what they are without it."""
        names = plain_names(self.ids) if any("module." in name for name in self.ids) else {}
        return {plain: name for name, plain in names.items() if plain != name}

    def spelled(self, name: str) -> list[str]:
        """The logical tensors that a name stands for, in any of its spellings."""
        if name in self.ids:
            return [name]
        return [self.unwrapped[name]] if name in self.unwrapped else self.live.get(name, [])

    def matching(self, pattern: str, what: str) -> list[str]:
        """What a pattern spells, or else all that it matches as in a shell. Something must."""
        if found := self.spelled(pattern):
            return found
        matches = (n for n in (*self.ids, *self.unwrapped, *self.live) if fnmatchcase(n, pattern))
        if found := list(dict.fromkeys(name for match in matches for name in self.spelled(match))):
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
