"""The `MegatronLayout` of a live model, from what each rank has read off its own part."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from pydist.core.errors import PydistError, explain, some
from pydist.core.geometry.views import row_major
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.piece import Piece
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec


class Place(NamedTuple):
    """A rank's coordinates. Those of data and context parallelism do not matter to weights."""

    pp: int
    tp: int
    ep: int
    etp: int


class Stage(NamedTuple):
    """Equal on the ranks of a pipeline stage."""

    sizes: Place
    layers: tuple[int, ...]
    """Of each model chunk."""
    padded_vocab: int | None
    has_fused_norms: bool
    grouped_experts: bool
    glu_interleave: int | None
    dtypes: tuple[tuple[str, str], ...]
    """Of its commonest tensors as "", and of others by their own names."""


class _Stated(NamedTuple):
    """What a config says of one of Megatron's settings."""

    setting: str
    """Megatron's name for it."""
    key: str
    """The config's."""
    value: object
    """The value that the config means. None if it does not say, and `_OFF` for no value."""


_OFF = "off"


def _rotation_stated(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_Stated]:
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {**config, **parameters.get("full_attention", parameters)}
    kind = rope.get("rope_type") or rope.get("type")
    # Gemma-3's layers have two bases, and either may stand in Megatron's one setting.
    has_two_bases = "sliding_attention" in parameters or "rope_local_base_freq" in config
    if not has_two_bases:
        yield _Stated("rotary_base", "rope_theta", rope.get("rope_theta"))

    if decoder.kv_rank:
        if kind == "yarn":
            yield _Stated("rotary_scaling_factor", "rope_scaling", rope.get("factor"))
        return
    yield _Stated("rotary_interleaved", "model_type", False)
    yield _Stated("rotary_percent", "partial_rotary_factor", rope.get("partial_rotary_factor", 1.0))
    if has_two_bases:
        return
    yield _Stated("rotary_scaling", "rope_scaling", kind == "llama3")
    if kind == "llama3":
        yield _Stated("rope_scaling_factor", "rope_scaling", rope.get("factor"))
    interpolation = rope.get("factor") if kind == "linear" else 1
    yield _Stated("rotary_seq_len_interpolation_factor", "rope_scaling", interpolation)


def _routing_stated(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_Stated]:
    has_bias = "router_bias" in decoder.family.modules.values()
    is_sigmoid = has_bias and "router_bias" not in decoder.absent
    scale = config.get("routed_scaling_factor", 1.0)
    yield _Stated("moe_router_topk", "num_experts_per_tok", config.get("num_experts_per_tok"))
    yield _Stated("moe_router_score_function", "model_type", "sigmoid" if is_sigmoid else "softmax")
    yield _Stated("moe_router_topk_scaling_factor", "routed_scaling_factor", scale)
    if not is_sigmoid and "norm_topk_prob" in config:
        yield _Stated("moe_router_pre_softmax", "norm_topk_prob", not config["norm_topk_prob"])
    if config.get("n_group") != config.get("topk_group"):  # Otherwise every group is chosen.
        yield _Stated("moe_router_num_groups", "n_group", config.get("n_group"))
        yield _Stated("moe_router_group_topk", "topk_group", config.get("topk_group"))


def _stated(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_Stated]:
    positions = "learned_absolute" if decoder.positions else "rope"
    softcap = config.get("attn_logit_softcapping") or _OFF
    yield _Stated("num_layers", "num_hidden_layers", decoder.layers)
    yield _Stated("num_attention_heads", "num_attention_heads", decoder.heads)
    yield _Stated("apply_residual_connection_post_layernorm", "model_type", False)
    yield _Stated("share_embeddings_and_output_weights", "tie_word_embeddings", decoder.tied)
    yield _Stated("position_embedding_type", "model_type", positions)
    yield _Stated("attn_logit_softcapping", "attn_logit_softcapping", softcap)
    for key in ("rms_norm_eps", "layer_norm_epsilon"):
        yield _Stated("layernorm_epsilon", key, config.get(key))
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        known = [name for name in ("silu", "gelu") if name in str(config.get(key))]
        yield _Stated("activation_func", key, known[0] if known else None)

    # Some architectures have a window by default, so a silent config counts only if it is Llama's.
    if "sliding_window" in config or config.get("model_type") == "llama":
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        yield _Stated("window_size", "sliding_window", window or _OFF)

    if not decoder.positions:
        yield from _rotation_stated(config, decoder)
    if not decoder.positions and not decoder.kv_rank:
        yield _Stated("num_query_groups", "num_key_value_heads", decoder.kv_heads)
    if decoder.experts:
        yield from _routing_stated(config, decoder)


def _agree(value: object, wanted: object) -> bool:
    if isinstance(value, list | tuple) and len(value) == 2 and isinstance(wanted, int):
        # A window is given as its reach to the left and right, with or without the token itself.
        return wanted in (value[0], value[0] + 1)
    if isinstance(value, float) and isinstance(wanted, int | float):
        return math.isclose(value, wanted, rel_tol=1e-6)
    return value == wanted


def require_same_function(
    settings: Mapping[str, object],
    model: ModelSpec,
    *,
    config: Mapping[str, Any] | None = None,
    allow_different: Collection[str] | None = None,
    whose: str = "the Megatron model",
) -> None:
    """Refuse Megatron's settings if they make another function than the model's config does.

    Settings that either side lacks pass.

    Args:
        settings: By Megatron's names.
        model: A model of a family.
        config: The model's config with its defaults filled in, if the caller has that.
        allow_different: Settings that may differ, by Megatron's name or the config's. None if the
            user's call has no such argument.
        whose: What to call the settings' owner.
    """
    assert isinstance(model.structure, Decoder)
    config = config or json.loads(model.config_json or "{}")
    for setting, key, wanted in _stated(config, model.structure):
        value = settings.get(setting)
        if value is None or wanted is None or _agree(value, wanted):
            continue
        names = {setting, key, *["rope_parameters"] * key.startswith("rope_")}
        if names.intersection(allow_different or ()):
            continue
        message = (
            f"{whose} has {setting}={value!r}, and so computes something other than "
            f"its config, whose {key} means {wanted!r}"
        )
        if allow_different is not None:
            message += (
                "; correct the config or, if the difference is meant, pass "
                f"allow_different=[{setting!r}] (--allow-different on the command line)"
            )
        raise PydistError(message)


def _in_order(places: Mapping[int, Place], sizes: Place) -> list[int]:
    """Whatever order Megatron was given, ranks with equal coordinates hold the same."""
    width, alike = len(places) // sizes.pp, dict[Place, list[int]]()
    for rank, place in sorted(places.items(), reverse=True):
        alike.setdefault(place, []).append(rank)
    wanted = [
        Place(stage, at % sizes.tp, at // sizes.etp % sizes.ep, at % sizes.etp)
        for stage in range(sizes.pp)
        for at in range(width)
    ]
    if Counter(wanted) != Counter(places.values()):
        raise PydistError(
            f"the {len(places)} ranks here are not a whole Megatron model of {sizes._asdict()}, or "
            "its experts' groups do not begin where its tensor-parallel groups do"
        )
    return [alike[place].pop() for place in wanted]


def layout_of_stages(model: ModelSpec, parts: Mapping[int, tuple[Place, Stage]]) -> MegatronLayout:
    stages = {place.pp: stage for place, stage in parts.values()}
    first, every = next(iter(stages.values())), [stages[pp] for pp in sorted(stages)]
    sizes, ranks = first.sizes, _in_order({r: part[0] for r, part in parts.items()}, first.sizes)
    try:
        layout = MegatronLayout(
            model=model,
            dp=len(ranks) // (sizes.pp * sizes.tp),
            tp=sizes.tp,
            pp=sizes.pp,
            vpp=len(first.layers),
            ep=sizes.ep,
            etp=sizes.etp
            if isinstance(model.structure, Decoder) and model.structure.experts
            else None,
            stages=[stage.layers[chunk] for chunk in range(len(first.layers)) for stage in every],
            padded_vocab=next((x.padded_vocab for x in every if x.padded_vocab), None),
            layer_spec="te" if any(stage.has_fused_norms for stage in every) else "local",
            grouped_experts=any(stage.grouped_experts for stage in every),
            glu_interleave=first.glu_interleave,
            ranks=ranks,
        )
    except ValidationError as error:
        raise PydistError(f"the Megatron model does not fit its config: {explain(error)}") from None
    return _with_dtypes(layout, parts)


def _with_dtypes(
    layout: MegatronLayout, parts: Mapping[int, tuple[Place, Stage]]
) -> MegatronLayout:
    wanted: dict[str, str] = {}
    for stage, rank in {stage: rank for rank, (_, stage) in parts.items()}.items():
        live = dict(stage.dtypes)
        wanted |= {x.tensor: live.get(x.local, live[""]) for x in layout.pieces(rank) if x.tensor}
    dtype, dtypes = dtype_options(layout.model, wanted)
    return layout.model_copy(update={"dtype": dtype, "dtypes": dtypes or None})


def _placed_alike(a: Piece, b: Piece) -> int:
    """How many elements of one tensor both put in the same places of one local tensor."""
    low = np.maximum(a.start, b.start)
    shape = np.maximum(np.minimum(np.add(a.start, a.shape), np.add(b.start, b.shape)) - low, 0)
    ours, theirs = (np.array(x.strides or row_major(x.shape)) for x in (a, b))
    gap = a.offset + (low - a.start) @ ours - b.offset - (low - b.start) @ theirs
    return 0 if gap or ((ours != theirs) & (shape > 1)).any() else int(shape.prod())


def require_same_places(given: Layout, live: Layout, rank: int) -> None:
    """However each is cut into pieces. Tensors that they store in other forms are not compared."""
    ours, theirs = (x.pieces(rank) if rank in x.ranks else () for x in (live, given))
    shapes = dict(given.model.shapes.items() & live.model.shapes.items())
    placed = defaultdict[tuple[str | None, str], list[Piece]](list)
    for piece in ours:
        placed[piece.tensor, piece.local].append(piece)
    names = {
        piece.local
        for piece in theirs
        if piece.tensor in shapes
        if sum(_placed_alike(piece, other) for other in placed[piece.tensor, piece.local])
        < math.prod(piece.shape)
    }
    if names:
        raise PydistError(
            f"layout= contradicts the Megatron model, whose {some(sorted(names), 3)} on rank "
            f"{rank} lie otherwise; leave it out, and give model="
        )
