"""A model's tensors, listed and numbered. Arrays refer to a logical tensor by its number here."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.views import Ints
from pydist.core.models.families.roles import Role
from pydist.core.models.names import plain_names
from pydist.core.values import FrozenMap


class LogicalTensor(NamedTuple):
    """One whole tensor of a model."""

    name: str
    shape: tuple[int, ...]
    layer: int
    """-1 before the first layer, and the number of layers after the last."""
    split_dim: int | None
    """The dim that tensor parallelism cuts, or None if the tensor is replicated."""
    role: Role | None = None
    """None in a model that has no family."""
    expert: int | None = None
    transposed: bool = False
    """Whether it is stored as (in, out)."""


class Catalog:
    """The tensors of a `ModelSpec`, in the forms that code looks up. Get one with `catalog_of`.

    A user may spell a tensor's name in three ways: as the logical name, as that name without the
    components that wrappers add, or as the name of the live tensor that it is part of.

    Args:
        tensors: In forward order, aliases included.
        tied: Each alias, and the logical tensor that it stands for.
        made_of: For a converted model, the numbers of the logical tensors in each live tensor.
    """

    def __init__(
        self,
        tensors: Iterable[LogicalTensor],
        tied: Mapping[str, str],
        made_of: Mapping[str, Iterable[int]],
    ) -> None:
        self.tensors = tuple(tensors)
        """In forward order, aliases included."""

        aliases = set(tied)
        shapes = {each.name: each.shape for each in self.tensors if each.name not in aliases}
        self.shapes = FrozenMap(shapes)
        """Each logical tensor's shape. Aliases are left out."""
        self.names = tuple(shapes)
        """The name that each number stands for."""
        self.ids = {name: number for number, name in enumerate(self.names)}
        """Each name's number. An alias has its target's."""
        self.ids |= {alias: self.ids[target] for alias, target in tied.items()}
        self.ndim = max([1, *map(len, shapes.values())])
        """Arrays pad every shape with leading ones to this many dims."""

        # A negative number stands for padding, which has no name.
        self.live = {
            live_name: [self.names[number] for number in dict.fromkeys(numbers) if number >= 0]
            for live_name, numbers in made_of.items()
        }
        """For a converted model, the names of the logical tensors in each live tensor."""

    @cached_property
    def padded_shapes(self) -> Ints:
        """A row for each logical tensor, with its shape padded to `ndim`."""
        rows = [(1,) * (self.ndim - len(shape)) + shape for shape in self.shapes.values()]
        return np.array(rows, np.int64).reshape(-1, self.ndim)

    @cached_property
    def unwrapped(self) -> dict[str, str]:
        """The logical names that have a wrapper's `module` in them, by their forms without it."""
        if not any("module." in name for name in self.ids):
            return {}
        return {plain: name for name, plain in plain_names(self.ids).items() if plain != name}

    def spelled(self, name: str) -> list[str]:
        """The logical names that `name` stands for in any of the three spellings, if any."""
        if name in self.ids:
            return [name]
        if name in self.unwrapped:
            return [self.unwrapped[name]]
        return self.live.get(name, [])

    def matching(self, pattern: str, what: str) -> list[str]:
        """The logical names that a pattern picks. It raises if there are none.

        A pattern that is a tensor's name picks that tensor. Any other is matched as in a shell,
        against all spellings. `what` names the argument that it came from, for the error.
        """
        exact = self.spelled(pattern)
        if exact:
            return exact
        matches: list[str] = []
        for spelling in (*self.ids, *self.unwrapped, *self.live):
            if fnmatchcase(spelling, pattern):
                matches += self.spelled(spelling)
        if not matches:
            raise PydistError(
                f"the pattern {pattern!r} in {what} matches no tensor; "
                f"patterns match whole logical names, such as {abbreviate(self.ids, 3)}"
            )
        return list(dict.fromkeys(matches))

    def dtypes_from(self, patterns: Mapping[str, str]) -> dict[int, str]:
        """The dtypes that patterns give to tensors, by number. A later pattern wins."""
        return {
            self.ids[name]: dtype
            for pattern, dtype in patterns.items()
            for name in self.matching(pattern, "dtypes")
        }
