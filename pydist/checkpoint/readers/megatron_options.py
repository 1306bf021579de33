"""The options that Megatron has saved beside its tensors, and what they say of those tensors.

Megatron-LM pickles its command line as `args`, and Megatron-Bridge writes `run_config.yaml`. Both
are brought to the names that a live model's settings have, so that one comparison serves all.
"""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from pydist.checkpoint.formats.unpickling import PickledObject
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError

RUN_CONFIG = "run_config.yaml"
INTERLEAVE = "moe_mlp_glu_interleave_size"

_SINCE_0_18 = ("moe_paged_stash_page_size", "mlp_chunks_for_training")
_SINCE_0_21 = ("mtp_ce_loss_weight", "rmsnorm_impl", "mamba_kernel_backend")
"""The files do not name Megatron's version, but `args` has every option that the version knew."""


class MegatronOptions(NamedTuple):
    """A run's options. Any of them may be absent."""

    values: Mapping[str, Any]
    is_from_bridge: bool = False
    """Whether they are Megatron-Bridge's options, and not Megatron-LM's command line."""

    @property
    def settings(self) -> dict[str, object]:
        """The options that decide the model's function, by the names of a live model's."""
        settings = dict(self.values)
        settings["activation_func"] = self._activation()
        if settings.get("position_embedding_type") in ("yarn", "mrope"):
            settings["position_embedding_type"] = "rope"
        if "moe_router_topk_scaling_factor" in settings:
            factor = settings["moe_router_topk_scaling_factor"]
            settings["moe_router_topk_scaling_factor"] = factor or 1.0

        if self.is_from_bridge:
            # Some of Bridge's providers scale the frequencies themselves, by a `scale_factor`.
            if "scale_factor" not in settings:
                settings["rotary_scaling"] = settings.get("rope_scaling")
            return settings

        settings["rotary_scaling"] = settings.get("use_rope_scaling")
        if "norm_epsilon" in settings:
            settings.setdefault("layernorm_epsilon", settings["norm_epsilon"])
        if "untie_embeddings_and_output_weights" in settings:
            is_untied = settings["untie_embeddings_and_output_weights"]
            settings["share_embeddings_and_output_weights"] = not is_untied
        if settings.get("group_query_attention") is False:
            settings["num_query_groups"] = settings.get("num_attention_heads")
        if settings.get("use_rotary_position_embeddings"):
            settings["position_embedding_type"] = "rope"
        return settings

    def _activation(self) -> str | None:
        """The activation's name, from Megatron-LM's flags or from the function that is named."""
        values = self.values
        if values.get("squared_relu"):
            return "squared_relu"
        if values.get("swiglu"):
            return "silu"
        function = values.get("activation_func")
        if isinstance(function, Mapping):
            function = function.get("_target_")
        if function is None:
            return "gelu" if "swiglu" in values else None
        name = str(getattr(function, "kind", function)).lower().replace("swiglu", "silu")
        for known in ("silu", "gelu"):
            if known in name:
                return known
        return name

    @property
    def has_centered_norms(self) -> bool | None:
        """Whether each norm's weight is stored less one, or None if the options do not say."""
        keys = self.values.keys() & {"apply_layernorm_1p", "layernorm_zero_centered_gamma"}
        return any(self.values[key] for key in keys) if keys else None

    @property
    def interleave(self) -> int | None:
        """How many rows of gate and of up alternated in each expert of the running model."""
        if self.values.get("moe_grouped_gemm") is False:  # Only grouped experts interleave.
            return None
        size: int | None = self.values.get(INTERLEAVE)
        return size

    @property
    def _cuts_experts(self) -> bool:
        """Whether tensor parallelism cut each expert in the run."""
        values = self.values
        size = values.get("expert_tensor_parallel_size") or values.get("tensor_model_parallel_size")
        return bool(size and size > 1)

    def interleave_of_weights(self, folder: StoredPath, allowed: Collection[str]) -> int | None:
        """The interleave of the stored weights.

        Megatron-LM 0.18 to 0.20 store the rows as they hold them. 0.21 and Bridge put them in
        plain order first.
        """
        if self.interleave is None or self.is_from_bridge or INTERLEAVE in allowed:
            return None
        has_newer_keys = [key in self.values for key in _SINCE_0_21]
        if all(has_newer_keys):
            return None
        is_older = not any(has_newer_keys) and all(key in self.values for key in _SINCE_0_18)
        if is_older and not self._cuts_experts:
            return self.interleave
        cause = (
            "experts cut by tensor parallelism" if is_older else "an unknown version of Megatron"
        )
        raise PydistError(
            f"{folder} was saved with {INTERLEAVE}={self.interleave} and {cause}, so pydist cannot "
            "tell the order of its experts' rows. If they are in plain order, as Megatron 0.21 "
            f"saves them, pass allow_different=[{INTERLEAVE!r}] (--allow-different on the command "
            "line)"
        )

    def interleave_of_moments(self, folder: StoredPath) -> int | None:
        """The interleave of the optimizer's state, which every version stores as it holds it."""
        shared = self.values.get("moe_shared_expert_glu_interleave_size")
        has_shared = shared and self.values.get("use_grouped_gemm_for_shared_expert")
        if has_shared or (self.interleave and (self.is_from_bridge or self._cuts_experts)):
            raise PydistError(
                f"the optimizer's state in {folder} has its rows interleaved for a kernel (see "
                f"{INTERLEAVE}), in an order that pydist cannot undo; resume the model without it"
            )
        return self.interleave


def _run_config(file: StoredPath) -> Mapping[str, Any]:
    """The options of the model and of the optimizer in Megatron-Bridge's YAML file."""
    try:
        yaml = import_module("yaml")
    except ImportError:
        raise PydistError(f"install PyYAML, with which pydist checks {file}") from None
    text = file.read_bytes()
    try:
        values = yaml.safe_load(text)
        return {**values.get("optimizer", {}), **values["model"]}
    except (yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
        raise PydistError(f"{file} is damaged or in an unknown form: {error!r}") from error


def options_in(folder: StoredPath, arguments: object) -> MegatronOptions:
    """The options of a checkpoint, whose common state has `arguments` as its `args`."""
    if isinstance(arguments, PickledObject) and isinstance(arguments.state, dict):
        return MegatronOptions(arguments.state)
    if isinstance(arguments, dict):
        return MegatronOptions(arguments)
    if (folder / RUN_CONFIG).is_file():
        return MegatronOptions(_run_config(folder / RUN_CONFIG), is_from_bridge=True)
    return MegatronOptions({})
