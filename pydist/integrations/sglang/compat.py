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
    f"{_SCHEDULER}.request_retirer",
    f"{_REQUEST}.extra_key",
    f"{_REQUEST}.retracted_stain",
)
"""What `backend.py` and `fence.py` need to abort, refuse and salt requests."""

SGLANG = Library(
    "sglang",
    tested=("1.0", NEWEST_TESTED),
    names=(
        *FRONTEND,
        *SCHEDULER,
        f"{_UPDATER}._session",
        f"{_UPDATER}.offload_tags",
        "sglang.srt.model_loader.loader:_initialize_model",
        "sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights",
    ),
)
