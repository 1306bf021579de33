"""A model as its logical tensors: whole, and named as `save_pretrained` names them."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Protocol, Self

from pydantic import Field, model_validator

from pydist.core.dtypes import Dtype
from pydist.core.errors import PydistError, some
from pydist.core.limits import MAX_LAYERS, MAX_TENSORS
from pydist.core.models.decoder import Decoder, Logical, read_decoder
from pydist.core.models.family import Family
from pydist.core.models.ties import resolve_ties
from pydist.core.values import EMPTY, Count, Frozen, FrozenMap, Map, Shape, Whole, as_shape


class _ConfigObject(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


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


def matching(names: Collection[str], pattern: str, what: str) -> list[str]:
    """The name that equals a pattern, or else those that match it as in a shell. Some must."""
    if found := [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]:
        return found
    raise PydistError(
        f"the pattern {pattern!r} in {what} matches no tensor; "
        f"patterns match whole logical names, such as {some(names, 3)}"
    )


class ModelSpec(Frozen):
    """The names, shapes, dtypes and ties of a model's tensors. Make one with a `from_` method."""

    structure: Decoder | Listing = Field(repr=False)
    """How the tensors are derived. Its contents are private."""
    dtype: Dtype = "float32"
    dtypes: Map[Dtype] = EMPTY
    """Name patterns of the tensors that differ from `dtype`."""
    config_json: str | None = Field(default=None, repr=False)
    """The config that `save_checkpoint` writes beside the weights."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtypes:
            self._exceptions(self.dtypes)
        return self

    @classmethod
    def from_hf_config(
        cls, config: Mapping[str, object] | _ConfigObject, *, family: Family | None = None
    ) -> Self:
        """The model that a config.json's contents, or a transformers config, describe."""
        values = plain_config(config)
        family = family or Family.builtin(str(values.get("model_type")))
        return cls(
            structure=read_decoder(values, family),
            dtype=values.get("dtype") or values.get("torch_dtype") or "float32",
            config_json=json.dumps(values, sort_keys=True),
        )

    @classmethod
    def from_shapes(
        cls,
        shapes: Mapping[str, Sequence[int]],
        *,
        dtype: str = "float32",
        dtypes: Mapping[str, str] | None = None,
        tied: Mapping[str, str] | None = None,
        split_dims: Mapping[str, int | None] | None = None,
        layers: Mapping[str, int] | None = None,
    ) -> Self:
        """Any model, from its shapes in forward order.

        `tied` maps an alias to its target. `split_dims` gives the dim that tensor parallelism
        cuts; other tensors are replicated. `layers` gives tensors their layer numbers, for
        pipeline stages; a tensor without one stays with the tensor before it.
        """
        listing = Listing(
            shapes={
                name: as_shape(shape, f"the shape of {name}") for name, shape in shapes.items()
            },
            tied=tied or {},
            split_dims=split_dims or {},
            layer_of=layers or {},
        )
        return cls(structure=listing, dtype=dtype, dtypes=dtypes or {})

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Each logical tensor's shape, in forward order. Aliases are in `tied`, and not here."""
        aliases = set(self.tied)
        return FrozenMap({t.name: t.shape for t in self._tensors if t.name not in aliases})

    @cached_property
    def tied(self) -> Mapping[str, str]:
        """Each alias, and the logical tensor that it stands for."""
        structure = self.structure
        if isinstance(structure, Listing):
            return FrozenMap(resolve_ties(structure.tied, structure.shapes))
        weights = {role: f"{name}.weight" for name, role in structure.family.modules.items()}
        tied = structure.tied and "head" in weights
        return FrozenMap({weights["head"]: weights["embedding"]} if tied else {})

    @property
    def numel(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def dtype_of(self, name: str) -> str:
        """The dtype of a logical tensor or of an alias."""
        if name not in self._ids:
            raise PydistError(f"the model has no tensor {name}")
        return self._own_exceptions.get(self.tied.get(name, name), self.dtype)

    @cached_property
    def _tensors(self) -> tuple[Logical, ...]:
        """Every tensor, aliases included."""
        return tuple(self.structure.tensors())

    @cached_property
    def _names(self) -> tuple[str, ...]:
        """Arrays hold a logical tensor as its position here."""
        return tuple(self.shapes)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Each name's position in `_names`. An alias has its target's."""
        ids = {name: index for index, name in enumerate(self._names)}
        return ids | {alias: ids[target] for alias, target in self.tied.items()}

    @cached_property
    def _ndim(self) -> int:
        """Arrays pad every shape with leading ones to this many dims."""
        return max([1, *map(len, self.shapes.values())])

    @cached_property
    def _own_exceptions(self) -> dict[str, str]:
        return self._exceptions(self.dtypes)

    def _exceptions(self, dtypes: Mapping[str, str]) -> dict[str, str]:
        """The dtypes that patterns give to logical tensors. A later pattern wins."""
        return {
            self.tied.get(name, name): dtype
            for pattern, dtype in dtypes.items()
            for name in matching(self._ids, pattern, "dtypes")
        }


def plain_config(config: Mapping[str, object] | _ConfigObject) -> dict[str, Any]:
    """A config as plain JSON values. A quantised model's is refused."""
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise PydistError(
            f"a config is a mapping or a transformers config, not {type(config).__name__}; "
            "for a folder or a hub name, use read_model"
        )
    given = dict(config) if isinstance(config, Mapping) else config.to_dict()
    try:
        text = json.dumps(given, default=lambda value: str(value).removeprefix("torch."))
    except (TypeError, ValueError, RecursionError) as error:
        raise PydistError(f"the config cannot be written as JSON: {error}") from error
    values: dict[str, Any] = json.loads(text)
    if values.get("quantization_config"):
        raise PydistError(
            "the config has a quantization_config, and pydist does not move quantised weights; "
            "use the unquantised checkpoint"
        )
    return values
