"""TRL has no place to register a weight sync, so this replaces the methods that do its own."""

import importlib
import socket
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any
from unittest import mock

from pydist.core.errors import PydistError
from pydist.engines.trainer.connect import connect_engines
from pydist.engines.vllm.settings import BACKEND

_DEFAULT_PORT = 51216


def _init_vllm(generation: Any, module: Any, init: Callable[[Any], None]) -> None:
    """Trainers with a sync of their own use the same client, so it is changed only meanwhile."""
    llm = partial(module.LLM, weight_transfer_config={"backend": BACKEND})
    with (
        mock.patch.object(module.VLLMClient, "init_communicator"),
        mock.patch.object(module, "LLM", llm),
    ):
        init(generation)
    # It is made in a trainer's constructor, and not told which.
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    trainer = next((x for x in owners if hasattr(x, "state") and hasattr(x, "log")), None)
    generation.pydist_trainer = trainer and weakref.ref(trainer)


def _port(wanted: int) -> int | None:
    """Another job on this host may have TRL's default."""
    try:
        if wanted == _DEFAULT_PORT:
            socket.create_server(("127.0.0.1", wanted)).close()
    except OSError:
        return None
    return wanted


def _sync_weights(generation: Any) -> None:
    """It connects on first use, by when the trainer has sharded its model."""
    if not hasattr(generation, "pydist_engines"):
        url = generation.server_base_url or f"{generation.server_host}:{generation.server_port}"
        is_local = generation.mode == "colocate"
        engine, port = (generation.llm, None) if is_local else (url, _port(generation.group_port))
        generation.pydist_engines = connect_engines(engine, generation.model, port=port)
    trainer = (known := getattr(generation, "pydist_trainer", None)) and known()
    report = generation.pydist_engines.update(version=trainer and trainer.state.global_step)
    vars(generation)["_llm_weights_sleeping"] = False
    if "train" in (metrics := getattr(trainer, "_metrics", {})):
        for name, value in report.metrics().items():
            metrics["train"][name].append(value)


def use_in_trl() -> None:
    """Make TRL's GRPO and other online trainers send weights to vLLM through pydist.

    Call it on every rank, before making the trainer. A server needs pydist's backend. Trainers that
    have a sync of their own, such as `OnlineDPOTrainer`, go on using that.

    Raises:
        PydistError: TRL is missing, or does not sync weights as 1.20 does.

    Example:
        >>> pydist.use_in_trl()  # doctest: +SKIP
    """
    try:
        module: Any = importlib.import_module("trl.generation.vllm_generation")
        generation = module.VLLMGeneration
        sync, init = generation.sync_weights, generation._init_vllm
        _ = module.LLM, module.VLLMClient.init_communicator
    except (ImportError, AttributeError) as error:
        raise PydistError(f"use_in_trl needs vLLM, and TRL as of 1.20: {error}") from error
    if sync is not _sync_weights:
        generation.sync_weights = _sync_weights
        generation._init_vllm = partialmethod(_init_vllm, module, init)
