"""A model as its logical tensors: whole, and named as `save_pretrained` names them."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self, TypeAlias

from pydantic import Field, model_validator

from pydist.core.dtypes import Dtype, DtypeLike, itemsize, usual_dtype
from pydist.core.errors import PydistError
from pydist.core.memo import recall, remembered
from pydist.core.models.block_fp8 import QUANTIZATION_KEY, SCALE_SUFFIX, BlockFp8, scheme_in
from pydist.core.models.catalog import Catalog
from pydist.core.models.config import ConfigObject, plain_config, stated_dtype
from pydist.core.models.converted import Converted
from pydist.core.models.decoder import Decoder, read_decoder
from pydist.core.models.family import Family
from pydist.core.models.listing import Listing, resolve_ties
from pydist.core.schema import json_object
from pydist.core.values import EMPTY, Frozen, FrozenMap, Map, as_shape

ShapeAndDtype: TypeAlias = tuple[tuple[int, ...], str]


class ModelSpec(Frozen):
    """The names, shapes, dtypes and ties of a model's tensors. Make one with a `from_` method."""

    structure: Decoder | Converted | Listing = Field(repr=False)
    """How the tensors are derived. Its contents are private."""
    dtype: Dtype = "float32"
    dtypes: Map[Dtype] = EMPTY
    """Name patterns of the tensors that do not have `dtype`, with the dtypes that they have."""
    config_json: str | None = Field(default=None, repr=False)
    """The config that `save_checkpoint` writes beside the weights."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A table's own patterns need no check, for which every tensor would be listed.
        is_tables = (
            isinstance(self.structure, Decoder) and self.dtypes == self.structure.wide_tensors
        )
        if self.dtypes and not is_tables:
            self._catalog.dtypes_from(self.dtypes)  # It raises for a pattern that matches nothing.
        return self

    @classmethod
    def from_hf_config(
        cls, config: Mapping[str, object] | ConfigObject, *, family: Family | None = None
    ) -> Self:
        """The model that a Hugging Face config describes.

        Args:
            config: The contents of config.json, or a transformers config.
            family: The architecture's table. By default the built-in one for its `model_type`.

        Raises:
            PydistError: The architecture or its quantisation is unknown, or a size is bad.

        Example:
            >>> sizes = dict(hidden_size=8, intermediate_size=16, vocab_size=10)
            >>> counts = dict(num_hidden_layers=1, num_attention_heads=2)
            >>> model = pydist.ModelSpec.from_hf_config({"model_type": "llama"} | sizes | counts)
            >>> model.shapes["model.layers.0.mlp.up_proj.weight"]
            (16, 8)
        """
        values = plain_config(config)
        if family is None and not values.get("model_type"):
            raise PydistError("the config has no model_type, which names its architecture")
        family = family or Family.builtin(str(values["model_type"]))
        decoder = read_decoder(values, family)
        return cls(
            structure=decoder,
            dtypes=decoder.wide_tensors,
            dtype=stated_dtype(values) or "float32",
            config_json=json.dumps(values, sort_keys=True),
        )

    @classmethod
    def from_shapes(
        cls,
        shapes: Mapping[str, Sequence[int]],
        *,
        dtype: DtypeLike = "float32",
        dtypes: Mapping[str, DtypeLike] | None = None,
        tied: Mapping[str, str] | None = None,
        split_dims: Mapping[str, int | None] | None = None,
        layers: Mapping[str, int] | None = None,
    ) -> Self:
        """Any model, from its shapes.

        Args:
            shapes: Each tensor's whole shape, in forward order.
            dtype: The dtype of most tensors.
            dtypes: Name patterns of the others, with their dtypes. A later pattern wins.
            tied: Each alias, and the tensor that it stands for.
            split_dims: The dim that tensor parallelism cuts. Other tensors are replicated.
            layers: Layer numbers, for pipeline stages. A tensor with none follows the one before.

        Raises:
            ValueError: A shape or dtype is bad, or an argument names no tensor.

        Example:
            >>> pydist.ModelSpec.from_shapes({"w": (4, 2), "b": (4,)}, split_dims={"w": 0}).numel
            12
        """
        checked = {name: as_shape(shape, f"the shape of {name}") for name, shape in shapes.items()}
        listing = Listing(
            shapes=checked,
            tied=tied or {},
            split_dims=split_dims or {},
            layer_of=layers or {},
        )
        return cls.model_validate({"structure": listing, "dtype": dtype, "dtypes": dtypes})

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
        if structure.tied and "head" in weights:
            return FrozenMap({weights["head"]: weights["embedding"]})
        return FrozenMap({})

    @property
    def numel(self) -> int:
        """The elements of all logical tensors together. Tied tensors count once."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    def dtype_of(self, name: str) -> str:
        """The dtype of one tensor.

        Args:
            name: A logical tensor or an alias.

        Raises:
            PydistError: The model has no such tensor.

        Example:
            >>> pydist.ModelSpec.from_shapes({"n": ()}, dtypes={"n": "int64"}).dtype_of("n")
            'int64'
        """
        catalog = self._catalog
        if name not in catalog.ids:
            logical_names = catalog.spelled(name)
            if not logical_names:
                raise PydistError(f"the model has no tensor {name}")
            name = logical_names[0]
        return self._other_dtypes.get(catalog.ids[name], self.dtype)

    @cached_property
    def _catalog(self) -> Catalog:
        # Models that differ only in their dtypes or their config share one.
        return recall(self.structure, Catalog, None, self._new_catalog)

    def _new_catalog(self) -> Catalog:
        made_of = {}
        if isinstance(self.structure, Converted):
            for live_name, parts in self.structure.members.items():
                made_of[live_name] = [stored for stored, _ in parts]
        return Catalog(self.structure.tensors(), self.tied, made_of)

    @cached_property
    def _scheme(self) -> BlockFp8 | None:
        # Looking at the text first spares most models the parsing.
        if not self.config_json or QUANTIZATION_KEY not in self.config_json:
            return None
        return scheme_in(json_object(self.config_json, "the config"))

    @cached_property
    def _other_dtypes(self) -> dict[int, str]:
        """What `dtypes` comes to, by tensor number."""
        return self._catalog.dtypes_from(self.dtypes)


# What follows is for pydist's own code. As methods, these would be part of the public class.


def catalog_of(model: ModelSpec) -> Catalog:
    """The model's tensors, listed and numbered. It is made once for each model."""
    return model._catalog


@remembered
def sizes_bytes_of(model: ModelSpec) -> Mapping[str, int]:
    """The size of each logical tensor."""
    shapes = model.shapes.items()
    return {name: math.prod(shape) * itemsize(model.dtype_of(name)) for name, shape in shapes}


def scheme_of(model: ModelSpec) -> BlockFp8 | None:
    """The quantisation in the model's config: that of its scales, or of the files it came from."""
    return model._scheme


def listed_model(
    tensors: Mapping[str, ShapeAndDtype], tied: Mapping[str, str] = EMPTY
) -> ModelSpec:
    """The model that is a plain list of these tensors."""
    usual = usual_dtype(tensors.values())
    return ModelSpec.from_shapes(
        {name: shape for name, (shape, _) in tensors.items()},
        dtype=usual,
        dtypes={name: dtype for name, (_, dtype) in tensors.items() if dtype != usual},
        tied=tied,
    )


def model_with(model: ModelSpec, names: Iterable[str]) -> ModelSpec:
    """A plain list of some of a model's tensors. Codes and their scales stay together."""
    if scheme_of(model):
        paired = []
        for name in names:
            weight = name.removesuffix(SCALE_SUFFIX)
            paired += [weight, weight + SCALE_SUFFIX]
        names = [name for name in paired if name in model.shapes]
    part = listed_model({name: (model.shapes[name], model.dtype_of(name)) for name in names})
    return _with_scheme_of(model, part)


def model_without(model: ModelSpec, names: Collection[str]) -> ModelSpec:
    """A plain list of a model's other tensors. Leaving an alias out leaves its target out too."""
    left_out = {model.tied.get(name, name) for name in names}
    if not left_out:
        return model
    tensors = {
        name: (shape, model.dtype_of(name))
        for name, shape in model.shapes.items()
        if name not in left_out
    }
    tied = {alias: target for alias, target in model.tied.items() if target not in left_out}
    return _with_scheme_of(model, listed_model(tensors, tied))


def _with_scheme_of(model: ModelSpec, part: ModelSpec) -> ModelSpec:
    """A part of a quantised model needs that model's config, which says what the blocks are."""
    if scheme_of(model):
        return part.model_copy(update={"config_json": model.config_json})
    return part


@remembered
def with_dtypes(model: ModelSpec, dtypes: Mapping[str, str]) -> ModelSpec:
    """The same model with these dtypes, by logical name. Any other tensor gets the usual one."""
    usual = usual_dtype((model.shapes[name], dtype) for name, dtype in dtypes.items())
    others = {name: dtype for name, dtype in dtypes.items() if dtype != usual}
    if usual == model.dtype and others == model.dtypes:
        return model
    return model.model_copy(update={"dtype": usual, "dtypes": others})


@remembered
def stored_form(model: ModelSpec) -> ModelSpec:
    """A converted model without its live form, so that every name means a logical tensor."""
    if not isinstance(model.structure, Converted):
        return model
    listing = Listing(shapes=model.structure.shapes, tied=model.structure.tied)
    dtypes = {name: model.dtype_of(name) for name in model.shapes}
    return with_dtypes(ModelSpec(structure=listing, config_json=model.config_json), dtypes)


@remembered
def live_form(model: ModelSpec) -> ModelSpec:
    """A converted model as one whose logical tensors are the live ones."""
    if not isinstance(model.structure, Converted):
        return model
    live = ModelSpec(structure=model.structure.live, config_json=model.config_json)
    made_of = catalog_of(model).live
    # A live tensor gets the dtype of its first stored tensor. One that is all padding has none.
    dtypes = {name: model.dtype_of(made_of[name][0]) for name in live.shapes if made_of[name]}
    return with_dtypes(live, dtypes)
