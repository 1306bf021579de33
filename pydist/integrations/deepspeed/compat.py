"""The private names that pydist uses of DeepSpeed, and the versions tested."""

from pydist.integrations.compat import Library

FULL_NUMEL = "ds_numel"
"""The attribute in which ZeRO-3 notes a parameter's real number of elements."""

_PARAMETERS = "deepspeed.runtime.zero.partition_parameters"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"

GATHER_DEPTH = f"{_PARAMETERS}:DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR"
"""It names the attribute that a parameter has while it is inside `GatheredParameters`."""
PARTITIONS = (
    GATHER_DEPTH,
    f"{_PARAMETERS}:Init.{FULL_NUMEL}",
    f"{_PARAMETERS}:Init.ds_active_sub_modules",
    f"{_PARAMETERS}:Init.ds_process_group",
    f"{_PARAMETERS}:Init.ds_secondary_tensor",
    f"{_PARAMETERS}:Init.ds_shape",
    f"{_PARAMETERS}:Init.ds_status",
    f"{_PARAMETERS}:Init.ds_tensor",
    f"{_PARAMETERS}:Init.ds_zero_partition_rank",
    f"{_PARAMETERS}:Init.ds_zero_partition_world_size",
    f"{_PARAMETERS}:Init.final_location",
)
STAGE_3_MASTERS = (
    f"{_STAGE_3}._partition_all_parameters",
    f"{_STAGE_3}._sub_group_optimizer",
    f"{_STAGE_3}._z3_optimizer",
    f"{_STAGE_3}.fp16_groups",
    f"{_STAGE_3}.fp32_partitioned_groups_flat",
    f"{_STAGE_3}.grad_position",
    f"{_STAGE_3}.sub_group_to_group_id",
)
FRAGMENTS = (
    "deepspeed.utils.mixed_precision_linkage:link_hp_params._hp_mapping",
    "deepspeed.utils.tensor_fragment:tensor_fragment.hp_fragment",
    "deepspeed.utils.tensor_fragment:tensor_fragment.hp_fragment_address",
    "deepspeed.utils.tensor_fragment:tensor_fragment.lp_fragment_address",
    f"{_STAGES_1_AND_2}.bit16_groups",
    f"{_STAGES_1_AND_2}.single_partition_of_fp32_groups",
)
"""Stages 1 and 2 call a rank's range of a parameter's master a fragment."""

DEEPSPEED = Library(
    "deepspeed", tested=("0.20", "0.20"), names=(*PARTITIONS, *STAGE_3_MASTERS, *FRAGMENTS)
)
