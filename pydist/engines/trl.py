"""TRL has no place to register a weight sync, so this replaces the methods that do its own."""

import importlib
from functools import partial
from typing import Any

from pydist.core.errors import PydistError
from pydist.engines.controls import BACKEND
from pydist.engines.engines import connect_engines


def _sync_weights(generation: Any) -> None:
    """It connects on first use, by when the trainer has sharded its model."""
    if not hasattr(generation, "pydist_engines"):
        url = generation.server_base_url or f"{generation.server_host}:{generation.server_port}"
        engine = generation.llm if generation.mode == "colocate" else url
        generation.pydist_engines = connect_engines(engine, generation.model)
    generation.pydist_engines.update()
    vars(generation)["_llm_weights_sleeping"] = False


def use_in_trl() -> None:
    """Make TRL's GRPO and other online trainers send weights to vLLM through pydist.

    Call it on every rank, before making the trainer. A server needs pydist's backend.

    Raises:
        PydistError: TRL is missing, or does not sync weights as 1.20 does.

    Example:
        >>> pydist.use_in_trl()  # doctest: +SKIP
    """
    try:
        module: Any = importlib.import_module("trl.generation.vllm_generation")
        generation, client, llm = module.VLLMGeneration, module.VLLMClient, module.LLM
        _ = generation.sync_weights, client.init_communicator
    except (ImportError, AttributeError) as error:
        raise PydistError(f"use_in_trl needs vLLM, and TRL as of 1.20: {error}") from error
    generation.sync_weights = _sync_weights
    client.init_communicator = lambda *_, **__: None
    module.LLM = partial(llm, weight_transfer_config={"backend": BACKEND})
