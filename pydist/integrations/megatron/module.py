"""Reads sizes, groups and settings off a live megatron-core model, which is never imported."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.layouts.engines.megatron_live import Place, Stage
from pydist.core.layouts.layout import Layout
from pydist.core.models.skipping import Skip, is_prediction_layer
from pydist.core.models.spec import ModelSpec
from pydist.weights.binding.binding import entries_of
from pydist.weights.binding.modules import is_a, names_without_wrappers, unwrapped

W = TypeVar("W")

NEEDS_MODEL = (
    "a Megatron model does not know its tensors' Hugging Face names; give model=read_model(name)"
)
_ROW_PARALLEL = ("RowParallelLinear", "TERowParallelLinear")
_OF_THE_MODULE = (
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "rotary_scaling",
    "share_embeddings_and_output_weights",
)


def as_one_module(weights: W | Sequence[nn.Module]) -> W | nn.Module:
    """Megatron hands a model out as a list of chunks, even of one."""
    if not isinstance(weights, list | tuple | nn.ModuleList):
        return weights  # type: ignore[return-value]
    if not chunks_of(chunks := nn.ModuleList(x for x in weights if isinstance(x, nn.Module))):
        return weights  # type: ignore[return-value]
    return chunks[0] if len(chunks) == 1 else chunks


def _language_model(chunk: Any) -> Any:
    """One that also sees or hears holds it as a part."""
    for module in (chunk, chunk._modules.get("language_model")):
        if any(kind.__name__ == "LanguageModule" for kind in type(module).__mro__):
            return module
    return None


def chunks_of(weights: object) -> list[Any]:
    """Its Megatron models, if it is made of those."""
    given = list(weights) if isinstance(weights, nn.ModuleList) else [weights]
    chunks = [unwrapped(each) for each in given if isinstance(each, nn.Module)]
    return chunks if all(hasattr(_language_model(x), "pg_collection") for x in chunks) else []


def to_be_read(weights: object, model: ModelSpec | None) -> nn.Module | None:
    """With no `model`, a Megatron model that is not cut up is a module like any other."""
    if not isinstance(weights, nn.Module) or not (chunks := chunks_of(weights)):
        return None
    return weights if model or any(group.size() > 1 for group in _axes(chunks[0])) else None


def _axes(chunk: Any) -> list[Any]:
    module = _language_model(chunk)
    groups, has_experts = module.pg_collection, module.config.num_moe_experts
    return [groups.pp, groups.tp, *([groups.ep, groups.expt_tp] if has_experts else ())]


def comparable(given: Mapping[str, object]) -> dict[str, object]:
    settings = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}
    function = settings["activation_func"]
    activation = str(getattr(function, "__name__", function)).lower()
    settings["activation_func"] = next((x for x in ("silu", "gelu") if x in activation), activation)
    settings["moe_router_topk_scaling_factor"] = settings["moe_router_topk_scaling_factor"] or 1.0
    if settings.get("position_embedding_type") in ("yarn", "mrope"):
        settings["position_embedding_type"] = "rope"
    return settings


def settings_of(chunk: Any) -> dict[str, object]:
    module = _language_model(chunk)
    own = {name: getattr(module, name) for name in _OF_THE_MODULE if hasattr(module, name)}
    return comparable(vars(module.config) | own)


def tensors_of(weights: nn.Module) -> dict[str, Tensor]:
    given = {n: x for n, x in entries_of(weights).items() if not n.endswith("_extra_state")}
    given = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    return {own: given[name] for name, own in names_without_wrappers(weights, given).items()}


def part_of(weights: nn.Module) -> tuple[Place, Stage]:
    chunks, tensors = chunks_of(weights), tensors_of(weights)
    axes, config = _axes(chunks[0]), chunks[0].config
    place = Place(*[group.rank() for group in axes], *[0] * (4 - len(axes)))
    sizes = Place(*[group.size() for group in axes], *[1] * (4 - len(axes)))
    dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
    commonest = (
        Counter(dtypes.values()).most_common(1)[0][0] if dtypes else dtype_name(config.params_dtype)
    )
    rows = [len(x) for name, x in tensors.items() if name.endswith("word_embeddings.weight")]
    return place, Stage(
        sizes=sizes,
        layers=tuple(len(chunk.decoder.layers) for chunk in chunks),
        padded_vocab=rows[0] * sizes.tp if rows else None,
        has_fused_norms=any(name.endswith("layer_norm_weight") for name in tensors),
        grouped_experts=any(name.endswith(".linear_fc1.weight0") for name in tensors),
        glu_interleave=getattr(config, "moe_mlp_glu_interleave_size", None),
        dtypes=(("", commonest), *((n, x) for n, x in dtypes.items() if x != commonest)),
    )


def row_parallel_weights(chunk: Any) -> Iterator[tuple[Tensor, int, int]]:
    """The weights whose columns tensor parallelism cuts, with this rank's part and the parts."""
    group = _language_model(chunk).pg_collection.tp
    for module in chunk.modules():
        if is_a(module, _ROW_PARALLEL) and not getattr(module, "is_expert", False):
            yield module.weight, group.rank(), group.size()


def require_all_placed(weights: nn.Module, layout: Layout, rank: int, skip: Skip) -> None:
    """Layers for multi-token prediction do not change what the model generates, and may stay."""
    known, tensors = layout.shapes(rank).keys() | layout.aliases(rank), tensors_of(weights)
    placed = {id(tensors[name]) for name in known if name in tensors}
    strays = [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and id(tensor) not in placed and tensor.numel()
        if not is_prediction_layer(name) and not skip.matches(name)
    ]
    if strays:
        raise PydistError(f"the Megatron model has {some(strays)}, which its config lacks")
    shapes = layout.shapes(rank)
    if absent := [n for n, x in shapes.items() if n not in tensors or tensors[n].shape != x]:
        raise PydistError(
            f"the Megatron model lacks {some(absent)} in the shape that its config gives"
        )
