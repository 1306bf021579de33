"""The private names that pydist uses of TRL, and the versions tested."""

from pydist.integrations.compat import Library

GENERATION_MODULE = "trl.generation.vllm_generation"

WEIGHTS_SLEEPING = f"{GENERATION_MODULE}:VLLMGeneration._llm_weights_sleeping"
"""pydist only sets this flag, so nothing else would notice if it were renamed."""

TRL = Library(
    "trl",
    tested=("1.20", "1.20"),
    names=(
        WEIGHTS_SLEEPING,
        f"{GENERATION_MODULE}:VLLMGeneration._init_vllm",
        f"{GENERATION_MODULE}:VLLMGeneration.sync_weights",
        f"{GENERATION_MODULE}:VLLMClient.init_communicator",
    ),
)
