"""A model that no family describes: a plain list of shapes."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError, some
from pydist.core.limits import MAX_LAYERS, MAX_TENSORS
from pydist.core.models.catalog import Logical
from pydist.core.values import EMPTY, Count, Frozen, Map, Shape, Whole


def resolve_ties(tied: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Map each alias to the end of its chain, which must be a tensor of the same shape."""
    resolved: dict[str, str] = {}
    for alias, target in tied.items():
        seen = {alias}
        while target in tied and target not in resolved:
            if target in seen:
                raise PydistError(f"the ties of {alias} form a cycle; one name must own the tensor")
            seen.add(target)
            target = tied[target]
        target = resolved.get(target, target)
        if target not in shapes:
            raise PydistError(f"{alias} is tied to {target}, which is not among the tensors")
        if shapes.get(alias, shapes[target]) != shapes[target]:
            raise PydistError(
                f"{alias} has shape {shapes[alias]} and cannot be tied to {target}, "
                f"which has shape {shapes[target]}"
            )
        resolved |= dict.fromkeys(seen, target)
    return {alias: resolved[alias] for alias in tied}


class Listing(Frozen):
    """Any model, tensor by tensor."""

    shapes: Map[Shape]
    tied: Map[str] = EMPTY
    split_dims: Map[Whole | None] = EMPTY
    layer_of: Map[Annotated[Count, Field(lt=MAX_LAYERS)]] = EMPTY

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.shapes) > MAX_TENSORS:
            raise PydistError(f"{len(self.shapes)} tensors are over the limit of {MAX_TENSORS}")
        shapes = self._all_shapes()
        for what, names in (("split_dims", self.split_dims), ("layers", self.layer_of)):
            if unknown := [name for name in names if name not in shapes]:
                raise PydistError(f"{what} names {some(unknown)}, which the model does not have")
        for name, dim in self.split_dims.items():
            if dim is not None and not -len(shapes[name]) <= dim < len(shapes[name]):
                raise PydistError(f"{name} has shape {shapes[name]}, and so no dim {dim} to split")
        return self

    def _all_shapes(self) -> dict[str, tuple[int, ...]]:
        ties = resolve_ties(self.tied, self.shapes)
        return {**self.shapes, **{alias: self.shapes[target] for alias, target in ties.items()}}

    @property
    def layers(self) -> int:
        return max(self.layer_of.values(), default=-1) + 1

    def tensors(self) -> Iterable[Logical]:
        """Every tensor, aliases included. One with no layer stays with the one before it."""
        layer, ties = -1, resolve_ties(self.tied, self.shapes)
        for name, shape in self._all_shapes().items():
            layer = self.layer_of.get(name, layer)
            dim = self.split_dims.get(ties.get(name, name), self.split_dims.get(name))
            yield Logical(name, shape, layer, None if dim is None else dim % len(shape))
