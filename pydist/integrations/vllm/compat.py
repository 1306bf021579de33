"""The private names that pydist uses of vLLM, and the versions tested.

The core's names are checked when it gets its first command, and those of a way of reloading when a
trainer connects. So an engine that lacks one is refused before it is paused.
"""

import importlib.util
from collections.abc import Iterator
from functools import cache
from importlib.abc import InspectLoader
from types import CodeType

from pydist.integrations.compat import Library

NEWEST_TESTED = "0.36"

_CORE = "vllm.v1.engine.core"
_REQUEST = "vllm.v1.request:Request"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
LAYERWISE_MODULE = "vllm.model_executor.model_loader.reload.layerwise"
DIRECT_MODULE = "vllm.model_executor.model_loader.reload.direct"

CORE = (
    f"{_CORE}:EngineCoreProc.input_queue",
    f"{_CORE}:EngineCoreProc._send_abort_outputs",
    f"{_CORE}:EngineCoreProc._handle_client_request",
    f"{_CORE}:EngineCoreProc._reject_add_in_shutdown",
    f"{_CORE}:EngineCoreProc._send_finish_outputs_to_client",
    "vllm.v1.core.sched.scheduler:Scheduler._pause_state",
    f"{_REQUEST}.abort_immediately",
)
REQUEST_ERROR = "vllm.outputs:RequestError"
CORE_THAT_REJECTS = (f"{_CORE}:EngineCoreProc.reject_new_requests", REQUEST_ERROR)
"""From 0.33, a user's pause may turn requests away, and an error can say to try again."""
FENCE = (
    "vllm.v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks",
    f"{_REQUEST}.block_hashes",
    f"{_REQUEST}.cache_salt",
    f"{_REQUEST}.update_block_hashes",
)
PARTS_OF_CONNECTOR = (
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector._connectors"
)
CORE_IN_LOCKSTEP = (
    f"{_CORE}:DPEngineCoreProc.pending_pause",
    f"{_CORE}:DPEngineCoreProc.ignore_start_dp_wave",
    f"{_CORE}:DPEngineCoreProc.engines_running",
)
READY_WORKERS = f"{_CORE}:EngineCore._initialize_kv_caches"
"""The step of a core's constructor after which its workers can take commands."""
ASK_ONE_CORE = "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async"
SET_WEIGHT_VERSION = f"{_CORE}:EngineCore.set_weight_version"
"""Some older versions cannot label their outputs."""
LEND_KV_CACHE = f"{_CORE}:EngineCore._set_kv_cache_reclaimable"
RELEASE_KV_CACHE = "vllm.v1.worker.extensible_kv_cache:_release_for_weight_update"
"""It is there only for speed, and only since 0.35."""

_LORA_MANAGER = "vllm.lora.model_manager:LoRAModelManager"
_MODELS = "vllm.entrypoints.openai.models.serving"
_POOLING = "vllm.entrypoints.pooling.base.serving"

ADAPTERS_IN_WORKER = (
    "vllm.lora.worker_manager:WorkerLoRAManager._adapter_manager",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
    f"{_LORA_MANAGER}._active_adapters",
    f"{_LORA_MANAGER}._create_merged_loras_inplace",
    f"{_LORA_MANAGER}._get_lora_layer_weights",
    f"{_LORA_MANAGER}._last_mapping",
    f"{_LORA_MANAGER}.lora_index_to_id",
)
PREEMPT = "vllm.v1.core.sched.scheduler:Scheduler._preempt_request"
STAMP_OUTPUTS = f"{_CORE}:EngineCore._attach_weight_version"
CHECK_MODEL = (
    "vllm.entrypoints.serve.engine.serving:BaseServing._check_model",
    f"{_POOLING}:PoolingBaseServing._check_model | {_POOLING}:PoolingServingBase._check_model",
)
LIST_MODELS = f"{_MODELS}:OpenAIServingModels.show_available_models"
LOAD_ADAPTER = f"{_MODELS}:OpenAIServingModels.load_lora_adapter"
UNLOAD_ADAPTER = f"{_MODELS}:OpenAIServingModels.unload_lora_adapter"
ERROR_RESPONSE = f"{_MODELS}:create_error_response"
ADAPTERS = (
    *ADAPTERS_IN_WORKER,
    PREEMPT,
    *CHECK_MODEL,
    LIST_MODELS,
    LOAD_ADAPTER,
    UNLOAD_ADAPTER,
    ERROR_RESPONSE,
)

LAYERWISE = (
    f"{LAYERWISE_MODULE}:_get_original_loader",
    f"{LAYERWISE_MODULE}:get_layerwise_info",
    f"{LAYERWISE_MODULE}:restore_layer_on_meta",
)
EXPERT_INPUT_SCALES = ("w13_input_scale", "w2_input_scale")
BY_LAYERS = (
    *LAYERWISE,
    f"{LAYERWISE_MODULE}:materialize_layer",
    f"{LAYERWISE_MODULE}:get_numel_loaded",
    f"{LAYERWISE_MODULE}:_layerwise_process",
    *(f"{_QUANTIZATION}.fp8:Fp8MoEMethod.{name}" for name in EXPERT_INPUT_SCALES),
)
KV_CACHE_SCALE = f"{_QUANTIZATION}.kv_cache:KVCacheScaleParameter"
DIRECT = (
    f"{DIRECT_MODULE}:begin_direct_reload",
    f"{DIRECT_MODULE}:loadable_tensors",
    f"{DIRECT_MODULE}:mark_loaded",
    KV_CACHE_SCALE,
)

_LM_HEAD = f"{_QUANTIZATION}.online.lm_head"
SHARE_SOURCE_HEADS = f"{_LM_HEAD}:share_source_lm_heads"
RESTORE_QUANTIZED_HEADS = f"{_LM_HEAD}:restore_quantized_lm_heads"
DRAFT_HEADS = (SHARE_SOURCE_HEADS, RESTORE_QUANTIZED_HEADS)
LAYER_NOT_LOADED = "missing from checkpoint"
"""In the error of an older draft loader that was given no tensor of a layer."""

# vLLM sets these flags on some objects and not on others, so a missing one proves nothing. They are
# checked with `require_flags`.
FILL_ON_RELOAD = "fill_on_reload"
"""On a weight that a direct reload fills with zeros as it begins."""
ALREADY_PROCESSED = "_already_called_process_weights_after_loading"
"""On a layer whose kernel will not repack its weights a second time."""
REQUIRED_PARAMETERS = "_required_params"
"""On a model: the names of the parameters that its first load filled."""
CHECKPOINT_PARAMETERS = "_ckpt_param_names"
"""On a model: the names of the parameters that hold a checkpoint's tensors."""

VLLM = Library(
    "vllm",
    tested=("0.24", NEWEST_TESTED),
    names=(
        *CORE,
        READY_WORKERS,
        *FENCE,
        PARTS_OF_CONNECTOR,
        *CORE_IN_LOCKSTEP,
        ASK_ONE_CORE,
        *ADAPTERS,
        *BY_LAYERS,
    ),
    since={
        "0.33": CORE_THAT_REJECTS,
        "0.35": (SET_WEIGHT_VERSION, LEND_KV_CACHE, STAMP_OUTPUTS, *DIRECT, *DRAFT_HEADS),
    },
)


@cache
def require_flags(module: str, *flags: str) -> None:
    """Raise `PydistError` unless a module's code uses these names, as attributes or as strings."""
    spec = importlib.util.find_spec(module)
    code = spec.loader.get_code(module) if spec and isinstance(spec.loader, InspectLoader) else None
    used = set(_names_in(code)) if code else set()
    for flag in flags:
        if flag not in used:
            raise VLLM.error_for(f"{module}:{flag}")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)
