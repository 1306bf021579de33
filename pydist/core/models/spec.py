"""A model as its logical tensors: whole, and named as `save_pretrained` names them."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

from pydantic import Field, model_validator

from pydist.core.dtypes import Dtype
from pydist.core.errors import PydistError
from pydist.core.models.catalog import Catalog
from pydist.core.models.config import ConfigObject, plain_config
from pydist.core.models.decoder import Decoder, read_decoder
from pydist.core.models.family import Family
from pydist.core.models.listing import Listing
from pydist.core.models.ties import resolve_ties
from pydist.core.values import EMPTY, Frozen, FrozenMap, Map, as_shape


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
            self._catalog.dtypes_from(self.dtypes)
        return self

    @classmethod
    def from_hf_config(
        cls, config: Mapping[str, object] | ConfigObject, *, family: Family | None = None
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
        return self._catalog.shapes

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
        if name not in self._catalog.ids:
            raise PydistError(f"the model has no tensor {name}")
        return self._exceptions.get(self._catalog.ids[name], self.dtype)

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self.structure.tensors(), self.tied)

    @cached_property
    def _exceptions(self) -> dict[int, str]:
        return self._catalog.dtypes_from(self.dtypes)


def catalog_of(model: ModelSpec) -> Catalog:
    return model._catalog
