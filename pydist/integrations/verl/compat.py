"""The private names that pydist uses of verl, and the versions tested.

The plugin runs in every verl job, so it checks nothing: a job with another backend must work with
any verl. If a method that it wraps is missing, a job that has chosen pydist fails aloud.
"""

from pydist.integrations.compat import Library

NEWEST_TESTED = "0.9"

_ENGINES = "verl.workers.engine"
_ROLLOUT = "verl.workers.rollout.vllm_rollout"

ADAPTER_NAME = f"{_ROLLOUT}.utils:VLLM_LORA_NAME"
ADAPTER_ID = f"{_ROLLOUT}.vllm_async_server:VLLM_LORA_INT_ID"
"""By these two, a server's requests ask for the adapter."""

FEATURE_FLAGS = {
    "FSDPEngine": (f"{_ENGINES}.fsdp.transformer_impl:FSDPEngine._qat_enabled",),
    "MegatronEngine": (f"{_ENGINES}.megatron.transformer_impl:MegatronEngine._qat_enabled",),
}
"""By the class of verl's engine: the attributes that tell of features that pydist must refuse."""

VERL = Library(
    "verl",
    tested=("0.9", NEWEST_TESTED),
    # Megatron's flags are left out, since verl is often installed without Megatron.
    names=(
        "verl.checkpoint_engine.base:CheckpointEngineManager.update_weights",
        "verl.checkpoint_engine.base:auto_await",
        "verl.workers.engine_workers:ActorRolloutRefWorker.update_weights",
        f"{_ROLLOUT}.vllm_async_server:vLLMHttpServer._preprocess_engine_kwargs",
        ADAPTER_NAME,
        ADAPTER_ID,
        *FEATURE_FLAGS["FSDPEngine"],
    ),
)
