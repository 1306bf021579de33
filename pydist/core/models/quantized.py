"""A quantised model is a plain list of tensors: codes, and beside each its scales."""

import json
from collections.abc import Collection, Mapping

from pydist.core.dtypes import CASTABLE
from pydist.core.errors import PydistError, some
from pydist.core.models.block_fp8 import CODE, CONFIG_KEY, SCALE, BlockFp8, grid_shape, stated
from pydist.core.models.decoder import Decoder
from pydist.core.models.families.roles import LINEAR_ROLES
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model, scheme_of


def quantized_names(model: ModelSpec) -> list[str]:
    """The tensors that are codes already."""
    names = model.shapes if scheme_of(model) else ()
    return [name for name in names if name + SCALE in names and model.dtype_of(name) == CODE]


def selection(model: ModelSpec, scheme: BlockFp8) -> list[str]:
    """A pattern picks among a family's linear layers, or else among matrices. A name is obeyed."""
    catalog, has_roles = catalog_of(model), isinstance(model.structure, Decoder)
    linear = {
        tensor.name
        for tensor in catalog.tensors
        if len(tensor.shape) > 1 and (tensor.role in LINEAR_ROLES or not has_roles)
        if model.dtype_of(tensor.name) in CASTABLE
    }
    if scheme.only is None and not has_roles:
        raise PydistError(
            "the model has no family to say which weights are linear; name them, as in "
            "BlockFp8(only=['*_proj.weight'])"
        )
    chosen = linear if scheme.only is None else set()
    for pattern in scheme.only or ():
        found = catalog.spelled(pattern) or linear.intersection(catalog.matching(pattern, "only"))
        if not found:
            raise PydistError(f"the pattern {pattern!r} in only matches no linear weight")
        chosen.update(found)
    skipped = {catalog.ids[n] for each in scheme.skip for n in catalog.matching(each, "skip")}
    if not (numbers := sorted({catalog.ids[name] for name in chosen} - skipped)):
        raise PydistError("the scheme leaves no weight to quantise")
    return [catalog.names[number] for number in numbers]


def quantized_model(
    model: ModelSpec, names: Collection[str], scheme: BlockFp8, dtypes: Mapping[str, str] = {}
) -> ModelSpec:
    """The model with those tensors as codes. `dtypes` replaces its own for others."""
    tensors, names = dict[str, tuple[tuple[int, ...], str]](), set(names)
    for name, shape in model.shapes.items():
        dtype = dtypes.get(name) or model.dtype_of(name)
        if name not in names:
            tensors.setdefault(name, (shape, dtype))
            continue
        if len(shape) < 2 or dtype not in (*CASTABLE, CODE):
            raise PydistError(
                f"{name} is {dtype}{list(shape)}, and only floating matrices quantise"
            )
        grid = grid_shape(shape, scheme.block)
        if model.shapes.get(name + SCALE, grid) != grid:
            raise PydistError(f"{name}{SCALE} does not have the shape {grid} of {name}'s blocks")
        tensors |= {name: (shape, CODE), name + SCALE: (grid, "float32")}
    if tied := [alias for alias, target in model.tied.items() if target in names]:
        raise PydistError(f"{some(tied)} is tied to another tensor, and cannot be quantised")
    plain = [
        name
        for name in (*model.shapes, *model.tied)
        if name not in names and not name.endswith(SCALE)
        if len(model.shapes[model.tied.get(name, name)]) > 1
    ]
    modules = [name.removesuffix(".weight") for name in plain if name.endswith(".weight")]
    # Readers hold a layer's experts in one module, however they are stored.
    stacks = {x.partition(".experts.")[0] for x in plain if ".experts." in x}
    stacks -= {x.partition(".experts.")[0] for x in names}
    modules += [f"{parent}.experts" for parent in sorted(stacks)]
    config = json.loads(model.config_json or "{}") | {CONFIG_KEY: stated(scheme, modules)}
    return listed_model(tensors, model.tied).model_copy(update={"config_json": json.dumps(config)})


def quantized_like(model: ModelSpec, part: ModelSpec) -> ModelSpec:
    """With those tensors as codes that are codes in `part`."""
    return quantized_model(model, quantized_names(part), scheme_of(part) or BlockFp8())


def plain_tensors(
    tensors: Mapping[str, tuple[tuple[int, ...], str]], dtype: str
) -> dict[str, tuple[tuple[int, ...], str]]:
    """Shapes and dtypes with no scales, and with `dtype` for what they were the scales of."""
    codes = {name for name, (_, its) in tensors.items() if its == CODE}
    if bare := [name for name in tensors if name in codes and name + SCALE not in tensors]:
        raise PydistError(f"{some(bare)} is {CODE}, and has no {SCALE} beside it")
    return {
        name: (shape, dtype if name in codes else its)
        for name, (shape, its) in tensors.items()
        if not (name.endswith(SCALE) and name.removesuffix(SCALE) in codes)
    }


def plain_model(model: ModelSpec, dtype: str = "bfloat16") -> ModelSpec:
    if not quantized_names(model):
        return model
    tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
    plain = listed_model(plain_tensors(tensors, dtype), model.tied)
    return plain.model_copy(update={"config_json": model.config_json})
