"""Models in block FP8.

A quantised model is a plain list of tensors. A quantised weight keeps its name and holds *codes*,
and beside it is a tensor of *scales*, whose name has SCALE_SUFFIX added. So layouts, plans and
files need nothing new for it. Its config says what the blocks are.
"""

import json
from collections.abc import Collection, Mapping

from pydist.core.dtypes import CASTABLE
from pydist.core.errors import PydistError, abbreviate
from pydist.core.limits import MAX_TENSORS
from pydist.core.models.block_fp8 import (
    CODE_DTYPE,
    QUANTIZATION_KEY,
    SCALE_SUFFIX,
    BlockFp8,
    quantization_config,
    scales_shape,
)
from pydist.core.models.decoder import Decoder
from pydist.core.models.families.roles import LINEAR_ROLES
from pydist.core.models.spec import ModelSpec, ShapeAndDtype, catalog_of, listed_model, scheme_of


def quantized_names(model: ModelSpec) -> list[str]:
    """The names of the tensors that are codes already."""
    if not scheme_of(model):
        return []
    shapes = model.shapes
    return [
        name
        for name in shapes
        if name + SCALE_SUFFIX in shapes and model.dtype_of(name) == CODE_DTYPE
    ]


def _require_few_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise PydistError(
            f"with its FP8 scales, the model is over the limit of {MAX_TENSORS} tensors"
        )


def require_room_for_scales(model: ModelSpec, scheme: BlockFp8) -> None:
    """Refuse experts that are too many once each has scales, without listing them."""
    decoder = model.structure
    if isinstance(decoder, Decoder) and scheme.only is None and not scheme.skip:
        expert_layers = decoder.layers - len(decoder.dense_layers)
        _require_few_tensors(2 * 3 * decoder.experts * expert_layers)


def weights_to_quantize(model: ModelSpec, scheme: BlockFp8) -> list[str]:
    """The names that a scheme's `only` and `skip` select, in the model's order.

    A pattern in `only` picks among the linear layers of a model that has a family, and among the
    floating matrices of any other. A whole name picks its tensor, whatever that is.
    """
    require_room_for_scales(model, scheme)
    catalog = catalog_of(model)
    has_roles = isinstance(model.structure, Decoder)
    if scheme.only is None and not has_roles:
        raise PydistError(
            "the model has no family to say which weights are linear; name them, as in "
            "BlockFp8(only=['*_proj.weight'])"
        )
    linear = set()
    for tensor in catalog.tensors:
        may_be_linear = tensor.role in LINEAR_ROLES or not has_roles
        if len(tensor.shape) > 1 and may_be_linear and model.dtype_of(tensor.name) in CASTABLE:
            linear.add(tensor.name)

    chosen = linear if scheme.only is None else set()
    for pattern in scheme.only or ():
        picked = catalog.spelled(pattern) or linear.intersection(catalog.matching(pattern, "only"))
        if not picked:
            raise PydistError(f"the pattern {pattern!r} in only matches no linear weight")
        chosen.update(picked)

    # By number, so that an alias and its target count as one.
    numbers = {catalog.ids[name] for name in chosen}
    for pattern in scheme.skip:
        numbers -= {catalog.ids[name] for name in catalog.matching(pattern, "skip")}
    if not numbers:
        raise PydistError("the scheme leaves no weight to quantise")
    return [catalog.names[number] for number in sorted(numbers)]


def quantized_model(
    model: ModelSpec, names: Collection[str], scheme: BlockFp8, dtypes: Mapping[str, str] = {}
) -> ModelSpec:
    """The model with the tensors in `names` as codes and scales, and a config that says so.

    `dtypes` overrides the model's dtypes, by logical name.
    """
    names = set(names)
    lacking_scales = sum(name + SCALE_SUFFIX not in model.shapes for name in names)
    _require_few_tensors(len(model.shapes) + lacking_scales)
    tensors: dict[str, ShapeAndDtype] = {}
    for name, shape in model.shapes.items():
        dtype = dtypes.get(name) or model.dtype_of(name)
        if name not in names:
            # If the model has scales already, they may have been entered with their codes.
            tensors.setdefault(name, (shape, dtype))
            continue
        if len(shape) < 2 or dtype not in (*CASTABLE, CODE_DTYPE):
            raise PydistError(
                f"{name} is {dtype}{list(shape)}, and only floating matrices quantise"
            )
        scales = name + SCALE_SUFFIX
        grid = scales_shape(shape, scheme.block)
        if model.shapes.get(scales, grid) != grid:
            raise PydistError(f"{scales} does not have the shape {grid} of {name}'s blocks")
        tensors[name] = (shape, CODE_DTYPE)
        tensors[scales] = (grid, "float32")

    aliases = [alias for alias, target in model.tied.items() if target in names]
    if aliases:
        raise PydistError(
            f"{abbreviate(aliases)} is tied to another tensor, and cannot be quantised"
        )

    config = json.loads(model.config_json or "{}")
    config |= {QUANTIZATION_KEY: quantization_config(scheme, _unquantized_modules(model, names))}
    return listed_model(tensors, model.tied).model_copy(update={"config_json": json.dumps(config)})


def _unquantized_modules(model: ModelSpec, quantized: Collection[str]) -> list[str]:
    """The modules whose matrices are not quantised, which a config must list for its readers."""
    matrices = []
    for name in (*model.shapes, *model.tied):
        if name in quantized or name.endswith(SCALE_SUFFIX):
            continue
        if len(model.shapes[model.tied.get(name, name)]) > 1:
            matrices.append(name)
    modules = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]

    # Readers hold a layer's experts in one module, however they are stored. It is listed if none of
    # its experts is quantised.
    parents = {name.partition(".experts.")[0] for name in matrices if ".experts." in name}
    parents -= {name.partition(".experts.")[0] for name in quantized}
    return modules + [f"{parent}.experts" for parent in sorted(parents)]


def quantized_like(model: ModelSpec, part: ModelSpec) -> ModelSpec:
    """`model`, quantised in the tensors that are codes in `part`, and with the same blocks."""
    return quantized_model(model, quantized_names(part), scheme_of(part) or BlockFp8())


def plain_tensors(tensors: Mapping[str, ShapeAndDtype], dtype: str) -> dict[str, ShapeAndDtype]:
    """Some tensors as they are once dequantised: codes get `dtype`, and their scales go."""
    codes = [name for name, (_, stored_dtype) in tensors.items() if stored_dtype == CODE_DTYPE]
    without_scales = [name for name in codes if name + SCALE_SUFFIX not in tensors]
    if without_scales:
        raise PydistError(
            f"{abbreviate(without_scales)} is {CODE_DTYPE}, and has no {SCALE_SUFFIX} beside it"
        )
    scales = {name + SCALE_SUFFIX for name in codes}
    return {
        name: (shape, dtype if stored_dtype == CODE_DTYPE else stored_dtype)
        for name, (shape, stored_dtype) in tensors.items()
        if name not in scales
    }


def plain_model(model: ModelSpec, dtype: str = "bfloat16") -> ModelSpec:
    """The model once dequantised to `dtype`. It keeps its config, and so knows its old blocks."""
    if not quantized_names(model):
        return model
    tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
    plain = listed_model(plain_tensors(tensors, dtype), model.tied)
    return plain.model_copy(update={"config_json": model.config_json})
