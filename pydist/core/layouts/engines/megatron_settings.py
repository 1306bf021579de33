"""Checks that Megatron computes the function that a model's config describes.

Megatron takes its settings from its own arguments. With another rotary base or another router, its
weights have the right shapes and names, and still give other results in any other engine.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pydist.core.errors import PydistError
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec


class _StatedSetting(NamedTuple):
    """What a config says of one of Megatron's settings."""

    setting: str
    """Megatron's name for the setting."""
    key: str
    """The config's key that decides it."""
    value: object
    """The value that the config means. None if it does not say, and `_OFF` for no value."""


_OFF = "off"


def _rotary_expectations(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_StatedSetting]:
    """What a config says of the rotary position embedding."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {**config, **parameters.get("full_attention", parameters)}
    kind = rope.get("rope_type") or rope.get("type")
    # Gemma-3's layers have two bases, and either may stand in Megatron's one setting.
    has_two_bases = "sliding_attention" in parameters or "rope_local_base_freq" in config
    if not has_two_bases:
        yield _StatedSetting("rotary_base", "rope_theta", rope.get("rope_theta"))

    if decoder.kv_rank:  # Latent attention has rotary settings of its own.
        if kind == "yarn":
            yield _StatedSetting("rotary_scaling_factor", "rope_scaling", rope.get("factor"))
        return
    yield _StatedSetting("rotary_interleaved", "model_type", False)
    yield _StatedSetting(
        "rotary_percent", "partial_rotary_factor", rope.get("partial_rotary_factor", 1.0)
    )
    if has_two_bases:
        return
    yield _StatedSetting("rotary_scaling", "rope_scaling", kind == "llama3")
    if kind == "llama3":
        yield _StatedSetting("rope_scaling_factor", "rope_scaling", rope.get("factor"))
    interpolation = rope.get("factor") if kind == "linear" else 1
    yield _StatedSetting("rotary_seq_len_interpolation_factor", "rope_scaling", interpolation)


def _router_expectations(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_StatedSetting]:
    """What a config says of how tokens are routed to experts."""
    has_bias = "router_bias" in decoder.family.modules.values()
    is_sigmoid = has_bias and "router_bias" not in decoder.absent
    scale = config.get("routed_scaling_factor", 1.0)
    yield _StatedSetting(
        "moe_router_topk", "num_experts_per_tok", config.get("num_experts_per_tok")
    )
    yield _StatedSetting(
        "moe_router_score_function", "model_type", "sigmoid" if is_sigmoid else "softmax"
    )
    yield _StatedSetting("moe_router_topk_scaling_factor", "routed_scaling_factor", scale)
    if not is_sigmoid and "norm_topk_prob" in config:
        yield _StatedSetting(
            "moe_router_pre_softmax", "norm_topk_prob", not config["norm_topk_prob"]
        )
    if config.get("n_group") != config.get("topk_group"):  # Otherwise every group is chosen.
        yield _StatedSetting("moe_router_num_groups", "n_group", config.get("n_group"))
        yield _StatedSetting("moe_router_group_topk", "topk_group", config.get("topk_group"))


def _expectations(config: Mapping[str, Any], decoder: Decoder) -> Iterator[_StatedSetting]:
    """What a config says of each of Megatron's settings that changes the model's function."""
    positions = "learned_absolute" if decoder.positions else "rope"
    softcap = config.get("attn_logit_softcapping") or _OFF
    yield _StatedSetting("num_layers", "num_hidden_layers", decoder.layers)
    yield _StatedSetting("num_attention_heads", "num_attention_heads", decoder.heads)
    yield _StatedSetting("apply_residual_connection_post_layernorm", "model_type", False)
    yield _StatedSetting("share_embeddings_and_output_weights", "tie_word_embeddings", decoder.tied)
    yield _StatedSetting("position_embedding_type", "model_type", positions)
    yield _StatedSetting("attn_logit_softcapping", "attn_logit_softcapping", softcap)
    for key in ("rms_norm_eps", "layer_norm_epsilon"):
        yield _StatedSetting("layernorm_epsilon", key, config.get(key))
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        known = [name for name in ("silu", "gelu") if name in str(config.get(key))]
        yield _StatedSetting("activation_func", key, known[0] if known else None)

    # Some architectures have a window by default, so a silent config counts only if it is Llama's.
    if "sliding_window" in config or config.get("model_type") == "llama":
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        yield _StatedSetting("window_size", "sliding_window", window or _OFF)

    if not decoder.positions:
        yield from _rotary_expectations(config, decoder)
    if not decoder.positions and not decoder.kv_rank:
        yield _StatedSetting("num_query_groups", "num_key_value_heads", decoder.kv_heads)
    if decoder.experts:
        yield from _router_expectations(config, decoder)


def _agree(value: object, wanted: object) -> bool:
    """Whether the value of a setting means the same as the one that the config wants."""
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
        settings: The settings, by Megatron's names.
        model: A model of a family.
        config: The model's config with its defaults filled in, if the caller has that.
        allow_different: Settings that may differ, by Megatron's name or the config's. None if the
            user's call has no such argument.
        whose: What to call the settings' owner.
    """
    assert isinstance(model.structure, Decoder)
    config = config or json.loads(model.config_json or "{}")
    for setting, key, wanted in _expectations(config, model.structure):
        value = settings.get(setting)
        if value is None or wanted is None or _agree(value, wanted):
            continue
        names = {setting, key}
        if key.startswith("rope_"):  # Newer configs keep all of these under one key.
            names.add("rope_parameters")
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
