"""The private names that pydist uses of TRL, and the versions tested."""

from pydist.integrations.compat import Library

GENERATION_MODULE = "trl.generation.vllm_generation"

WEIGHTS_SLEEPING = f"{GENERATION_MODULE}:VLLMGeneration._llm_weights_sleeping"
"""pydist only sets this flag, so nothing else would notice if it were renamed."""

ASYNC_MODULE = "trl.trainer.async_grpo_trainer"
SELECT_ADAPTER_SYNC = f"{ASYNC_MODULE}:select_adapter_sync"
ASYNC_NAMES = (
    SELECT_ADAPTER_SYNC,
    f"{ASYNC_MODULE}:AsyncGRPOTrainer._init_lora_sync",
    f"{ASYNC_MODULE}:AsyncGRPOTrainer._sync_weight_merged",
    f"{ASYNC_MODULE}:AsyncGRPOTrainer.model_version",
    f"{ASYNC_MODULE}:AsyncGRPOTrainer.weight_transfer",
    f"{ASYNC_MODULE}:AsyncRolloutLoop._check_sampling_replay",
    f"{ASYNC_MODULE}:AsyncRolloutWorker._loop_cls",
    f"{ASYNC_MODULE}:AsyncRolloutWorker._loop_kwargs",
)

TRL = Library(
    "trl",
    tested=("1.20", "1.20"),
    names=(
        WEIGHTS_SLEEPING,
        f"{GENERATION_MODULE}:VLLMGeneration._init_vllm",
        f"{GENERATION_MODULE}:VLLMGeneration.sync_weights",
        f"{GENERATION_MODULE}:VLLMClient.init_communicator",
        *ASYNC_NAMES,
    ),
)
