"""The private names that pydist uses of transformers, and the versions tested.

From version 5, transformers may rearrange a checkpoint's tensors as it loads them. Version 4 never
does, and so rightly lacks the code for it.
"""

from pydist.integrations.compat import Library

_MODEL = "transformers.modeling_utils:PreTrainedModel"

CONVERT_AND_LOAD = "transformers.core_model_loading:convert_and_load_state_dict_in_model"
REVERT_CONVERSION = "transformers.core_model_loading:revert_weight_conversion"
CONVERSION_MAPPING = "transformers.conversion_mapping:get_model_conversion_mapping"
LOAD_CONFIG = "transformers.modeling_utils:LoadStateDictConfig"
REMOVE_TIED_WEIGHTS = "transformers.modeling_utils:remove_tied_weights_from_state_dict"
CONVERTER = "transformers.core_model_loading:WeightConverter"
LOADERS_DEEPCOPY = "transformers.core_model_loading:deepcopy"
CONVERSIONS = (
    CONVERT_AND_LOAD,
    REVERT_CONVERSION,
    CONVERSION_MAPPING,
    LOAD_CONFIG,
    REMOVE_TIED_WEIGHTS,
    "transformers.core_model_loading:Transpose.check_dims",
    f"{CONVERTER}.operations",
    f"{CONVERT_AND_LOAD}._weight_conversions",
)
"""What tracing transformers' loader needs. A model has `_weight_conversions` only once loaded."""

FROM_CONFIG = f"{_MODEL}._from_config"
INITIALIZED_MARK = f"{_MODEL}._is_hf_initialized"
IGNORED_KEYS = (
    f"{_MODEL}._keys_to_ignore_on_load_missing",
    f"{_MODEL}._keys_to_ignore_on_load_unexpected",
    f"{_MODEL}._keys_to_ignore_on_save",
)
DTYPE_PLAN = f"{_MODEL}._get_dtype_plan"
SAVE_CUSTOM_CODE = "transformers.dynamic_module_utils:custom_object_save"
ROPE_FUNCTIONS = "transformers.modeling_rope_utils:ROPE_INIT_FUNCTIONS"

TRANSFORMERS = Library(
    "transformers",
    tested=("5.27", "5.27"),
    names=(
        FROM_CONFIG,
        INITIALIZED_MARK,
        *IGNORED_KEYS,
        SAVE_CUSTOM_CODE,
        ROPE_FUNCTIONS,
        f"{_MODEL}._auto_class",
        f"{_MODEL}._hf_peft_config_loaded",
        "transformers.utils.logging:EmptyTqdm",
    ),
    since={"5": (*CONVERSIONS, DTYPE_PLAN)},
)


def converts_weights() -> bool:
    """Whether the installed transformers may rearrange tensors as it loads them.

    The version decides, and not whether the code can be found. If the code has moved, this raises
    `PydistError`, where a plain "no" would store rearranged tensors under the wrong names.
    """
    if TRANSFORMERS.is_older_than("5"):
        return False
    TRANSFORMERS.require(CONVERT_AND_LOAD)
    return True
