"""Reads sizes, groups and settings off a live megatron-core model, which is never imported."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.engines.megatron_live import MegatronCoordinates, MegatronStage
from pydist.core.layouts.layout import Layout
from pydist.core.models.names import SkipPatterns, is_prediction_layer
from pydist.core.models.spec import ModelSpec
from pydist.weights.binding.binding import entries_of
from pydist.weights.binding.modules import is_a, names_without_wrappers, unwrapped
from pydist.weights.binding.stages import as_module

W = TypeVar("W")

NEEDS_MODEL = (
    "a Megatron model does not know its tensors' Hugging Face names; give model=read_model(name)"
)
_ROW_PARALLEL = ("RowParallelLinear", "TERowParallelLinear")
_MODULE_SETTINGS = (
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "rotary_scaling",
    "share_embeddings_and_output_weights",
)
"""The settings that Megatron keeps on the model itself, and not in its config."""


def as_one_module(weights: W | Sequence[nn.Module]) -> W | nn.Module:
    """A list of Megatron's chunks, or of other stages, as one module. Anything else as it is."""
    if isinstance(weights, list | tuple | nn.ModuleList):
        chunks = nn.ModuleList(item for item in weights if isinstance(item, nn.Module))
        if chunks_of(chunks):
            return chunks[0] if len(chunks) == 1 else chunks
    return as_module(weights)


def chunks_of(weights: object) -> list[Any]:
    """The unwrapped chunks of a Megatron model, or nothing if `weights` is no such model."""
    items = list(weights) if isinstance(weights, nn.ModuleList) else [weights]
    chunks = [unwrapped(item) for item in items if isinstance(item, nn.Module)]
    is_megatron = all(hasattr(_language_model(chunk), "pg_collection") for chunk in chunks)
    return chunks if is_megatron else []


def to_be_read(weights: object, model: ModelSpec | None) -> nn.Module | None:
    """`weights`, if their layout must be read as a Megatron model's.

    With no `model`, a Megatron model that is not cut up is a module like any other.
    """
    if not isinstance(weights, nn.Module):
        return None
    chunks = chunks_of(weights)
    if not chunks:
        return None
    if model or any(group.size() > 1 for group in _parallel_groups(chunks[0])):
        return weights
    return None


def _language_model(chunk: Any) -> Any:
    """A chunk's language model, or None. A multimodal model keeps it in a submodule."""
    for module in (chunk, chunk._modules.get("language_model")):
        if is_a(module, ["LanguageModule"]):
            return module
    return None


def _parallel_groups(chunk: Any) -> list[Any]:
    """The process groups that cut the weights: pp and tp, and with experts also ep and etp."""
    module = _language_model(chunk)
    groups = module.pg_collection
    if module.config.num_moe_experts:
        return [groups.pp, groups.tp, groups.ep, groups.expt_tp]
    return [groups.pp, groups.tp]


def settings_of(chunk: Any) -> dict[str, object]:
    """A chunk's settings, from its config and from the module, in a `comparable` form."""
    module = _language_model(chunk)
    own = {name: getattr(module, name) for name in _MODULE_SETTINGS if hasattr(module, name)}
    return comparable(vars(module.config) | own)


def comparable(given: Mapping[str, object]) -> dict[str, object]:
    """Megatron's settings, with one spelling for the values that mean the same."""
    settings = {
        name: tuple(value) if isinstance(value, list) else value for name, value in given.items()
    }
    settings["activation_func"] = _activation_name(settings["activation_func"])
    settings["moe_router_topk_scaling_factor"] = settings["moe_router_topk_scaling_factor"] or 1.0
    if settings.get("position_embedding_type") in ("yarn", "mrope"):
        settings["position_embedding_type"] = "rope"
    return settings


def _activation_name(function: object) -> str:
    """The name of an activation function. All forms of SiLU have one name, as do those of GELU."""
    name = str(getattr(function, "__name__", function)).lower()
    for family in ("silu", "gelu"):
        if family in name:
            return family
    return name


def tensors_of(weights: nn.Module) -> dict[str, Tensor]:
    """A Megatron model's tensors, by their names without wrappers."""
    tensors = {
        key: value
        for key, value in entries_of(weights).items()
        if isinstance(value, Tensor) and not key.endswith("_extra_state")
    }
    return {name: tensors[key] for key, name in names_without_wrappers(weights, tensors).items()}


def part_of(weights: nn.Module) -> tuple[MegatronCoordinates, MegatronStage]:
    """This rank's coordinates in a Megatron model, and a description of its pipeline stage."""
    chunks = chunks_of(weights)
    tensors = tensors_of(weights)
    config = chunks[0].config

    groups = _parallel_groups(chunks[0])
    absent_axes = len(MegatronCoordinates._fields) - len(groups)
    coordinates = [group.rank() for group in groups] + [0] * absent_axes
    group_sizes = [group.size() for group in groups] + [1] * absent_axes
    sizes = MegatronCoordinates(*group_sizes)

    embeddings = [
        tensor for name, tensor in tensors.items() if name.endswith("word_embeddings.weight")
    ]
    stage = MegatronStage(
        sizes=sizes,
        layers=tuple(len(chunk.decoder.layers) for chunk in chunks),
        padded_vocab=len(embeddings[0]) * sizes.tp if embeddings else None,
        has_fused_norms=any(name.endswith("layer_norm_weight") for name in tensors),
        grouped_experts=any(name.endswith(".linear_fc1.weight0") for name in tensors),
        # Versions of Megatron that lack this setting never interleave.
        glu_interleave=getattr(config, "moe_mlp_glu_interleave_size", None),
        dtypes=_stage_dtypes(tensors, config),
    )
    return MegatronCoordinates(*coordinates), stage


def _stage_dtypes(tensors: Mapping[str, Tensor], config: Any) -> tuple[tuple[str, str], ...]:
    """The commonest dtype under the name "", and then each tensor that has another."""
    dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
    if not dtypes:
        return (("", dtype_name(config.params_dtype)),)
    commonest, _ = Counter(dtypes.values()).most_common(1)[0]
    exceptions = [(name, dtype) for name, dtype in dtypes.items() if dtype != commonest]
    return (("", commonest), *exceptions)


def row_parallel_weights(chunk: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Each weight whose columns tensor parallelism cuts, with this rank's part and the count."""
    group = _language_model(chunk).pg_collection.tp
    for module in chunk.modules():
        if is_a(module, _ROW_PARALLEL) and not getattr(module, "is_expert", False):
            yield module.weight, group.rank(), group.size()


def require_all_placed(weights: nn.Module, layout: Layout, rank: int, skip: SkipPatterns) -> None:
    """Refuse a Megatron model that has other parameters, or other shapes, than its layout.

    Layers for multi-token prediction do not change what the model generates, and may stay.
    """
    tensors = tensors_of(weights)
    shapes = layout.shapes(rank)
    layout_names = shapes.keys() | layout.aliases(rank)
    placed_ids = {id(tensors[name]) for name in layout_names if name in tensors}
    unplaced = [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and id(tensor) not in placed_ids and tensor.numel()
    ]
    strays = [name for name in unplaced if not is_prediction_layer(name) and not skip.matches(name)]
    if strays:
        raise PydistError(f"the Megatron model has {abbreviate(strays)}, which its config lacks")

    absent = [
        name
        for name, shape in shapes.items()
        if name not in tensors or tensors[name].shape != shape
    ]
    if absent:
        raise PydistError(
            f"the Megatron model lacks {abbreviate(absent)} in the shape that its config gives"
        )
