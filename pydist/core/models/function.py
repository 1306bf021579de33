"""Whether two Hugging Face configs make the same function of the same weights.

Equal weights are not enough for equal outputs: a rotary base, a norm's epsilon or a router's
top-k is in the config, and in no tensor. This module reduces a config to its *settings*, which are
the entries that can change the output, each in one spelling, and compares two sets of them.

No table can list every architecture's settings, so the rule is the reverse. An entry is a setting
unless it is known to be inert: a name, a dtype, a token's id, a training knob or a choice of
kernel. A setting that only one config states is not compared, since its default is the config
class's secret. `integrations/transformers/same_function.py` first asks transformers for those
defaults.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pydist.core.errors import PydistError

ConfigSettings: TypeAlias = dict[str, Any]
"""Each setting's value by its dotted name. The language model's settings have no prefix."""

_INERT = re.compile(
    r"""
    # Names, versions and bookkeeping.
    ^_ | version | (^|_)(name|path|class|url|hash)$ | ^(architectures|auto_map|seed)$
    | ^(id2label|label2id|num_labels|problem_type|finetuning_task|task_specific_params|prefix)$
    # Storage: precision, quantisation, ties and padding, all of which the tensors show.
    | dtype | fp32 | float32 | fp16 | bf16 | quantization_config | compression_config | ^tie_
    | vocab_size
    # Tokens, and the defaults of generation.
    | _token_(id|ids|index)$ | ^(max_length|min_length|max_new_tokens|do_sample|temperature)$
    | ^(top_p|typical_p|early_stopping|num_return_sequences|bad_words_ids)$ | _penalty$ | beam
    | suppress_tokens | no_repeat_ngram | generation_config
    # Training: initial values, noise and losses.
    | initializer | (^|_)init($|_) | dropout | pdrop | layerdrop | drop_(path|rate) | jitter
    | loss | checkpointing | ^(seq_aux|rescale_prenorm_residual|time_step_(min|max|floor))$
    | ^freeze_ | ^summary_
    # How the same values are computed, and which of them are returned.
    | implementation | use_cache | flash | kernel(s|_backend)$ | ^(pretraining_tp|ep_size)$
    | _(tp|pp|ep|fsdp)_plan$ | ^output_(attentions|hidden_states|router_logits|scores|past)$
    | ^return_dict | logits_to_keep | ^(mamba_)?chunk_size(_feed_forward)?$ | ^torchscript$
    | ^(use_mambapy|use_associative_scan|reorder_and_upcast_attn)$
    # The longest input. Where rotary scaling depends on it, it is folded into that.
    | ^(max_position_embeddings|n_positions|n_ctx|seq_length|context_len(gth)?)$
    | ^(model_max_length|max_model_len|max_seq_len|max_sequence_length)$
    # Prediction layers only make drafts, which the model itself then verifies.
    | (^|_)(mtp|nextn)(_|$)
    """,
    re.VERBOSE,
)

_SHAPES_THE_OUTPUT = re.compile(
    r"rope|rotary|eps(ilon)?$|(^|_)act(ivation)?(_|$)|window|layer_types|softcap|multiplier"
    r"|scal(e|ing|ar)|top_?k|experts|router|scoring|norm|heads?(_|$)|alibi|clip|causal|swiglu"
)

_LANGUAGE_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_ROTARY_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")

_SYNONYMS = {
    # Activations.
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "gelu_python": "gelu",
    # Kinds of rotary scaling, under older names and those that engines give them.
    "su": "longrope",
    "mrope": "default",
    "deepseek_yarn": "yarn",
    "deepseek_llama_scaling": "yarn",
    # Kinds of layer.
    "attention": "full_attention",
    "mamba": "linear_attention",
}

_SAME_ARCHITECTURE = {
    "mistral": "llama",
    "ministral": "llama",
    "qwen2": "llama",
    "kimi_k2": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
}
"""Model types that differ from another only by their tensors and their other settings."""

_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


class ConfigDifference(NamedTuple):
    """A setting to which two configs give different values."""

    name: str
    ours: Any
    theirs: Any


def allowed_names(allow_different: str | Iterable[str]) -> tuple[str, ...]:
    """A user's `allow_different`, which is one setting's name or several, as a tuple."""
    if isinstance(allow_different, str):
        return (allow_different,)
    if isinstance(allow_different, Iterable):
        names = tuple(allow_different)
        if all(isinstance(name, str) for name in names):
            return names
    raise PydistError(
        f'allow_different takes names of settings, such as ["rope_theta"], not {allow_different!r}'
    )


def shapes_the_output(key: str) -> bool:
    """Whether a key's name alone suggests that it is a setting, for a key that no class lists."""
    return _SHAPES_THE_OUTPUT.search(key) is not None


def differences(
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    *,
    allow_different: str | Iterable[str] = (),
    max_length: int | None = None,
) -> list[ConfigDifference]:
    """The settings that both configs state, and with different values.

    Args:
        ours: A config as plain values.
        theirs: The other config.
        allow_different: Settings to leave out. A name stands for all the settings under it, so
            "rope_scaling" covers "rope_scaling.factor", and "vision_config" that whole part.
        max_length: The longest sequence that will be run, if known. A window that is at least as
            long hides nothing.
    """
    allowed = allowed_names(allow_different)
    our_settings = settings_of(ours, max_length)
    their_settings = settings_of(theirs, max_length)
    found = []
    for name, our_value in our_settings.items():
        if name not in their_settings or _is_allowed(name, allowed):
            continue
        if not _agree(name, our_value, their_settings[name]):
            found.append(ConfigDifference(name, our_value, their_settings[name]))
    return found


def refusal(found: list[ConfigDifference], sides: tuple[str, str]) -> PydistError:
    """The error for some differences. `sides` names the owners of the two configs, ours first."""
    our_side, their_side = sides
    clauses = []
    for name, our_value, their_value in found:
        # Configs spell this in two ways, and the user will search theirs for one of them.
        spelling = " (rope_parameters)" if "rope_scaling" in name else ""
        clauses.append(
            f"{name}{spelling} is {_shown(our_value)} for {our_side} "
            f"and {_shown(their_value)} for {their_side}"
        )
    names = list(dict.fromkeys(_short_name(difference.name) for difference in found))
    return PydistError(
        f"{our_side} and {their_side} would compute different functions of the same weights: "
        f"{'; '.join(clauses)}. Give both the same config or, if the difference is meant, pass "
        f"allow_different={names} (--allow-different on the command line)"
    )


def settings_of(config: Mapping[str, Any], max_length: int | None = None) -> ConfigSettings:
    """The entries of a config that can change the model's output, each in one spelling."""
    entries = language_config(config)
    settings = _rotary_settings(entries)
    for key, value in _with_derived_values(entries, max_length).items():
        if _INERT.search(key) or key in _ROTARY_KEYS or key in settings:
            continue
        if isinstance(value, Mapping) and "__float__" not in value:
            for name, inner_value in settings_of(value).items():
                settings[f"{key}.{name}"] = inner_value
        else:
            settings[key] = _canonical(value)
    return settings


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Lift a multimodal config's language part, so that it compares with a text-only config."""
    entries = {str(key): value for key, value in config.items()}
    for key in _LANGUAGE_PARTS:
        part = entries.pop(key, None)
        if not isinstance(part, Mapping):
            continue
        # The language model reads only its own part, so copies at the top count for nothing.
        for stale in ("model_type", *_ROTARY_KEYS):
            entries.pop(stale, None)
        entries |= language_config(part)
    return entries


def _with_derived_values(config: dict[str, Any], max_length: int | None) -> dict[str, Any]:
    """Replace the entries whose meaning depends on other entries by what they come to."""
    entries = dict(config)

    model_type = str(entries.pop("model_type", None) or "").removesuffix("_text")
    if model_type:
        entries["model_type"] = _SAME_ARCHITECTURE.get(model_type, model_type)

    if entries.get("num_key_value_heads", 0) is None:
        entries["num_key_value_heads"] = entries.get("num_attention_heads")
    if "qk_rope_head_dim" in entries:
        # Latent attention has its own sizes, and each library puts another of them here.
        entries.pop("head_dim", None)
    if entries.get("n_group") in (None, 1, entries.get("topk_group")) and "topk_group" in entries:
        # A router that keeps all of its groups is one with no groups.
        entries |= {"n_group": 1, "topk_group": 1}

    if model_type == "laguna" and entries.get("gating") is True:
        entries["gating"] = "per-head"
    if entries.get("use_bidirectional_attention") is True:
        entries["is_causal"] = False

    # These two are folded into the rotary settings, where they count.
    entries.pop("original_max_position_embeddings", None)
    if any(key in entries for key in _ROTARY_KEYS):
        entries.pop("partial_rotary_factor", None)

    if "sliding_window" in entries:
        entries["sliding_window"] = _window(entries, max_length)
    entries.pop("use_sliding_window", None)
    has_window = entries.get("sliding_window") is not None
    layer_types = entries.get("layer_types")
    if not has_window or layer_types:
        # These only say which layers slide, where no list does.
        entries.pop("max_window_layers", None)
        entries.pop("sliding_window_pattern", None)
    has_one_rotation = not _rotations_by_layer_type(entries.get("rope_parameters"))
    if "sliding_window" in entries and not has_window and has_one_rotation and layer_types:
        full = {"sliding_attention": "full_attention"}
        entries["layer_types"] = [full.get(str(kind), kind) for kind in layer_types]
    return entries


def _window(config: Mapping[str, Any], max_length: int | None) -> Any:
    """The sliding window, or None if it hides no token from any layer."""
    window = config["sliding_window"]
    if config.get("use_sliding_window") is False:
        return None
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list | tuple) and set(map(str, layer_types)) == {"full_attention"}:
        return None
    longest = max_length or config.get("max_position_embeddings")
    if isinstance(window, int) and (
        window <= 0 or (isinstance(longest, int) and window >= longest)
    ):
        return None
    return window


def _rotations_by_layer_type(parameters: object) -> dict[str, Mapping[str, Any]]:
    """The parts of `rope_parameters`, where kinds of layer have rotations of their own."""
    if not isinstance(parameters, Mapping):
        return {}
    return {kind: part for kind, part in parameters.items() if isinstance(part, Mapping)}


def _rotary_settings(config: Mapping[str, Any]) -> ConfigSettings:
    """The rotary embedding's settings, from the old spelling or the new one."""
    if not any(key in config for key in _ROTARY_KEYS):
        return {}
    # As in transformers, `rope_scaling` wins where a config has both.
    parameters = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(parameters, Mapping):
        parameters = {}
    by_layer_type = _rotations_by_layer_type(parameters)
    if not by_layer_type:
        return _one_rotation(parameters, config)

    settings = {}
    layer_types = config.get("layer_types")
    for kind, part in by_layer_type.items():
        if layer_types and kind.endswith("_attention") and kind not in layer_types:
            continue
        for name, value in _one_rotation(part, config).items():
            settings[f"{kind}.{name}"] = value
    return settings


def _one_rotation(parameters: Mapping[str, Any], config: Mapping[str, Any]) -> ConfigSettings:
    """The settings of one rotary embedding. What `parameters` lacks comes from the config."""
    scaling = {key: value for key, value in parameters.items() if value is not None}
    settings = {}

    theta = scaling.pop("rope_theta", config.get("rope_theta"))
    if theta is not None:
        settings["rope_theta"] = theta
    fraction = scaling.pop("partial_rotary_factor", config.get("partial_rotary_factor"))
    if not config.get("rotary_dim"):
        # Where a config gives the rotated width itself, engines work the fraction out from that.
        settings["partial_rotary_factor"] = 1.0 if fraction is None else fraction

    older_kind = scaling.pop("type", "default")
    stated_kind = scaling.pop("rope_type", older_kind)
    if stated_kind == "deepseek_yarn":
        # SGLang writes this over any kind, and takes a missing factor to be one.
        scaling.setdefault("factor", 1.0)
    kind = _canonical(stated_kind)
    stretches_nothing = scaling.get("factor") == 1 and scaling.get("attention_factor", 1) == 1
    if kind in ("linear", "yarn") and stretches_nothing:
        kind = "default"

    longest = config.get("max_position_embeddings")
    original = scaling.pop("original_max_position_embeddings", longest)
    original = config.get("original_max_position_embeddings") or original
    if kind == "default":
        scaling.pop("factor", None)
    if kind == "dynamic" and longest is not None:
        settings["max_position_embeddings"] = longest
    if kind in ("yarn", "longrope", "llama3") and original is not None:
        scaling["original_max_position_embeddings"] = original
        if isinstance(longest, int) and isinstance(original, int) and original > 0:
            scaling.setdefault("factor", longest / original)
    if kind == "yarn":
        scaling = _YARN_DEFAULTS | scaling

    settings["rope_scaling.rope_type"] = kind
    for key, value in scaling.items():
        settings[f"rope_scaling.{key}"] = _canonical(value)
    return settings


def _canonical(value: Any) -> Any:
    """A value in the one spelling in which it is compared."""
    if isinstance(value, str):
        return _SYNONYMS.get(value, value)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, Mapping) and list(value) == ["__float__"]:
        # This is how transformers writes an infinity in JSON.
        return float(value["__float__"])
    return value


def _agree(name: str, ours: Any, theirs: Any) -> bool:
    """Whether two values of one setting mean the same."""
    if not ours and not theirs:
        # None, false, zero and an empty list all turn a feature off.
        return True
    if ours is None or theirs is None:
        # A size or a list that is None is worked out from the others. Any other None is "off".
        is_derived = re.search(r"(_size|_dim|_heads|_types|n_inner|_config|num_ln_.*)$", name)
        return is_derived is not None and not re.search("window|chunk", name)
    if isinstance(ours, list) and isinstance(theirs, list):
        # A list by layer may have further entries for prediction layers.
        if len(ours) != len(theirs) and not name.endswith("layer_types"):
            return False
        return all(_agree(name, *pair) for pair in zip(ours, theirs, strict=False))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        if isinstance(ours, int) and isinstance(theirs, int):
            return ours == theirs
        # A value may have passed through float32.
        return math.isclose(ours, theirs, rel_tol=2e-7)
    return bool(ours == theirs)


def _is_allowed(name: str, allowed: tuple[str, ...]) -> bool:
    """Whether `allow_different` covers a setting, under any name that a user may know it by."""
    spellings = [name]
    if re.search("rope_scaling|rope_theta|partial_rotary_factor", name):
        spellings.append("rope_parameters." + name.replace("rope_scaling.", ""))
    if name == "layer_types":
        # The list changes with the window that is turned on or off.
        spellings.append("sliding_window")
    if name == "sliding_window":
        spellings.append("use_sliding_window")
    for given in allowed:
        wanted = given.removeprefix("text_config.")
        if any(f".{wanted}." in f".{spelling}." for spelling in spellings):
            return True
    return False


def _short_name(name: str) -> str:
    """The name by which a user allows a setting. Rotary scaling is allowed as a whole."""
    return re.sub(r"rope_scaling\..*", "rope_scaling", name)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
