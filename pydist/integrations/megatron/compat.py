"""The private names that pydist uses of megatron-core and Megatron-Bridge, and the versions tested.

pydist reads megatron-core's objects as the user passes them in, and so never has to import it.
"""

from pydist.integrations.compat import Library

_WRAPPER = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_BUCKET_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"

WRAPPER_PACKAGE = "megatron.core.distributed"
GATHER_HOOK_MAKER = f"{_WRAPPER}._make_forward_pre_hook"
PARAM_RANGE_MAP = (
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._get_model_param_range_map"
)

MEGATRON = Library(
    "megatron-core",
    module="megatron.core",
    tested=("0.16", "0.21"),
    names=(
        GATHER_HOOK_MAKER,
        f"{_WRAPPER}.bucket_groups",
        f"{_WRAPPER}.ddp_config",
        f"{_WRAPPER}.expert_parallel_bucket_groups",
        f"{_BUCKET_GROUP}.cached_grad_buffer_shard_list",
        f"{_BUCKET_GROUP}.intra_distributed_optimizer_instance_size",
        f"{_BUCKET_GROUP}.param_gather_dispatched",
        f"{_BUCKET_GROUP}.param_gather_handle",
        PARAM_RANGE_MAP,
        "megatron.core.models.common.language_module.language_module:LanguageModule.pg_collection",
    ),
)

_MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
_MODEL_BRIDGE = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"

PARAM_MAPPING = f"{_MAPPINGS}:MegatronParamMapping"
AUTO_MAPPING = f"{_MAPPINGS}:AutoMapping"
ZERO_CENTERED_MAPPING = f"{_MAPPINGS}:RMSNorm2ZeroCenteredRMSNormMapping"
STATE_DICT = "megatron.bridge.models.hf_pretrained.state:StateDict"
BRIDGE_NAMES = (
    "megatron.bridge:AutoBridge._model_bridge",
    f"{_MODEL_BRIDGE}._validate_conversion_mappings",
    f"{PARAM_MAPPING}.broadcast_tensor_to_tp_ranks",
    f"{PARAM_MAPPING}.scatter_to_tp_ranks",
    f"{PARAM_MAPPING}.tp_rank",
    AUTO_MAPPING,
    ZERO_CENTERED_MAPPING,
    STATE_DICT,
)

ADAPTER_ENABLED = "_adapter_enabled"

BRIDGE = Library(
    "megatron-bridge",
    module="megatron.bridge",
    tested=("0.8", "0.8"),
    names=(*BRIDGE_NAMES, f"megatron.bridge.peft.adapter_wrapper:AdapterWrapper.{ADAPTER_ENABLED}"),
)
