"""A model that no family describes: a plain list of shapes, some of which are tied."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from pydist.core.errors import PydistError, abbreviate
from pydist.core.limits import MAX_LAYERS, MAX_TENSORS
from pydist.core.models.catalog import LogicalTensor
from pydist.core.values import EMPTY, Count, Frozen, Map, Shape, Whole


def resolve_ties(tied: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Map each alias to the tensor whose storage it shares.

    In `tied`, an alias may point to another alias. Each such chain must end at a tensor in
    `shapes`, and an alias that has a shape there must have the same.
    """
    resolved: dict[str, str] = {}
    for alias, target in tied.items():
        # Follow the chain to its end, or to an alias whose end is known.
        chain = {alias}
        while target in tied and target not in resolved:
            if target in chain:
                raise PydistError(f"the ties of {alias} form a cycle; one name must own the tensor")
            chain.add(target)
            target = tied[target]
        target = resolved.get(target, target)

        if target not in shapes:
            raise PydistError(f"{alias} is tied to {target}, which is not among the tensors")
        if alias in shapes and shapes[alias] != shapes[target]:
            raise PydistError(
                f"{alias} has shape {shapes[alias]} and cannot be tied to {target}, "
                f"which has shape {shapes[target]}"
            )
        resolved |= dict.fromkeys(chain, target)
    return {alias: resolved[alias] for alias in tied}


class Listing(Frozen):
    """Any model, tensor by tensor. The fields are the arguments of `ModelSpec.from_shapes`."""

    shapes: Map[Shape]
    tied: Map[str] = EMPTY
    split_dims: Map[Whole | None] = EMPTY
    layer_of: Map[Annotated[Count, Field(lt=MAX_LAYERS)]] = EMPTY

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.shapes) > MAX_TENSORS:
            raise PydistError(f"{len(self.shapes)} tensors are over the limit of {MAX_TENSORS}")
        shapes = self._shapes_with_aliases()
        for argument, names in (("split_dims", self.split_dims), ("layers", self.layer_of)):
            unknown = [name for name in names if name not in shapes]
            if unknown:
                raise PydistError(
                    f"{argument} names {abbreviate(unknown)}, which the model does not have"
                )
        for name, dim in self.split_dims.items():
            if dim is not None and not -len(shapes[name]) <= dim < len(shapes[name]):
                raise PydistError(f"{name} has shape {shapes[name]}, and so no dim {dim} to split")
        return self

    def _shapes_with_aliases(self) -> dict[str, tuple[int, ...]]:
        shapes = dict(self.shapes)
        for alias, target in resolve_ties(self.tied, self.shapes).items():
            shapes[alias] = self.shapes[target]
        return shapes

    @property
    def layers(self) -> int:
        """The number of layers."""
        return max(self.layer_of.values(), default=-1) + 1

    def tensors(self) -> Iterable[LogicalTensor]:
        """Every tensor, aliases included. One with no layer is in that of the tensor before it."""
        ties = resolve_ties(self.tied, self.shapes)
        layer = -1
        for name, shape in self._shapes_with_aliases().items():
            layer = self.layer_of.get(name, layer)
            # An alias is split as its target is, if that is given.
            target = ties.get(name, name)
            dim = self.split_dims.get(target, self.split_dims.get(name))
            split_dim = None if dim is None else dim % len(shape)
            yield LogicalTensor(name, shape, layer, split_dim)
