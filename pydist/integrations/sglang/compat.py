"""The private names that pydist uses of SGLang, and the versions tested."""

from pydist.integrations.compat import Library

NEWEST_TESTED = "1.0"

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_REQUEST = "sglang.srt.managers.req:Req"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"

WEIGHT_REPLACERS = ("begin_weight_update", "update_weights_from_disk", "update_weights_from_ipc")
"""The frontend's methods by which a user replaces the weights without pydist."""

FRONTEND = tuple(
    f"{_MANAGER}.{name}"
    for name in (
        "generate_request",
        "is_pause",
        "is_pause_cond",
        "model_update_lock",
        "release_memory_occupation",
        *WEIGHT_REPLACERS,
    )
)
"""What `frontend.py` wraps or watches. They are checked at the engine's first command."""

SCHEDULER = (
    f"{_SCHEDULER}._abort_unavailable",
    f"{_SCHEDULER}._add_request_to_queue",
    f"{_SCHEDULER}.inflight_steps",
    f"{_SCHEDULER}.request_retirer",
    f"{_REQUEST}.extra_key",
    f"{_REQUEST}.retracted_stain",
    f"{_REQUEST}.weight_version_events",
)
"""What a worker needs to abort, refuse, salt and label requests."""

_LORA_MANAGER = "sglang.srt.lora.lora_manager:LoRAManager"
_POOL = "sglang.srt.lora.mem_pool:LoRAMemoryPool"

ADAPTERS_IN_FRONTEND = (
    f"{_MANAGER}._load_lora_adapter_locked",
    f"{_MANAGER}.lora_ref_cache",
    f"{_MANAGER}.unload_lora_adapter",
    "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase._resolve_lora_path",
)
ADAPTERS_IN_WORKER = (
    f"{_LORA_MANAGER}._notify_lora_slots_updated",
    f"{_LORA_MANAGER}._unload_lora_adapter",
    f"{_POOL}._clear_buffer_slot_for_base",
    f"{_POOL}._get_num_experts",
    f"{_POOL}.load_lora_weight_to_buffer",
)

SGLANG = Library(
    "sglang",
    tested=("1.0", NEWEST_TESTED),
    names=(
        *FRONTEND,
        *SCHEDULER,
        *ADAPTERS_IN_FRONTEND,
        *ADAPTERS_IN_WORKER,
        f"{_UPDATER}._session",
        f"{_UPDATER}.offload_tags",
        "sglang.srt.model_loader.loader:_initialize_model",
        "sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights",
    ),
)
