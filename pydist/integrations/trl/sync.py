"""`use_in_trl`, and the methods that it puts in place of those of TRL's `VLLMGeneration`."""

import importlib
import socket
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, partialmethod
from typing import Any

from pydist._patching import replaced_in_this_thread
from pydist.core.errors import PydistError
from pydist.integrations.trl.asynchronous import serve_async_trainer
from pydist.integrations.trl.compat import ASYNC_MODULE, GENERATION_MODULE, TRL, WEIGHTS_SLEEPING
from pydist.integrations.trl.options import TrlOptions, log_report
from pydist.integrations.vllm.settings import BACKEND
from pydist.serving.http import url_of
from pydist.serving.trainer.connect import connect_engines

_DEFAULT_PORT = 51216
"""TRL's default for `vllm_group_port`."""


def _server_url(generation: Any) -> str:
    address = f"{generation.server_host}:{generation.server_port}"
    return url_of(generation.server_base_url or address)


def _find_trainer() -> Any:
    """The trainer whose constructor is running. It does not give itself to its generation."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if hasattr(owner, "state") and hasattr(owner, "log"):
            return owner
    return None


def _init_vllm(generation: Any, module: Any, init: Callable[[Any], None]) -> None:
    """Run TRL's own `init`, with pydist's backend for an `LLM`, and without TRL's NCCL group."""
    # A later call of `use_in_trl` is for later trainers.
    options: TrlOptions = type(generation).pydist_options
    generation.pydist_options = options
    if options.adapter_name and generation.mode == "colocate":
        raise PydistError(
            "TRL's colocated vLLM generates with no adapter, so lora='adapter' would never be "
            "used; leave it out, or use vllm_mode='server'"
        )

    # Trainers with a sync of their own use the same client, so it is changed only meanwhile.
    make_llm = partial(module.LLM, weight_transfer_config={"backend": BACKEND})
    with (
        replaced_in_this_thread(module.VLLMClient, "init_communicator", lambda *_, **__: None),
        replaced_in_this_thread(module, "LLM", make_llm),
    ):
        init(generation)

    # Only the main process has a client.
    if client := getattr(generation, "vllm_client", None):
        client.get_server_info = partial(options.server_info, _server_url(generation))
        client.model = options.adapter_name or client.model
    trainer = _find_trainer()
    generation.pydist_trainer = weakref.ref(trainer) if trainer else None


def _port(wanted: int) -> int | None:
    """The port for the workers. Another job may have TRL's default, and then any will do."""
    if wanted != _DEFAULT_PORT:
        return wanted
    try:
        socket.create_server(("127.0.0.1", wanted)).close()
    except OSError:
        return None
    return wanted


def _connect(generation: Any) -> Any:
    options = generation.pydist_options.of_connect
    if generation.mode == "colocate":
        return connect_engines(generation.llm, generation.model, **options)
    options = {"port": _port(generation.group_port)} | options
    return connect_engines(_server_url(generation), generation.model, **options)


def _sync_weights(generation: Any) -> None:
    """Update the engines, and add the figures to the trainer's metrics."""
    # Connecting waits until now, by when the trainer has sharded its model.
    if not hasattr(generation, "pydist_engines"):
        generation.pydist_engines = _connect(generation)
    trainer_reference = getattr(generation, "pydist_trainer", None)
    trainer = trainer_reference() if trainer_reference else None
    step = trainer.state.global_step if trainer else None
    report = generation.pydist_engines.update(version=step, **generation.pydist_options.of_update)
    # An update wakes the weights.
    generation._llm_weights_sleeping = False
    log_report(trainer, report)


def use_in_trl(**options: Any) -> None:
    """Make TRL's GRPO and other online trainers send weights to vLLM through pydist.

    Call it on every rank, before making the trainer. A server needs only PYDIST_API_KEY.
    `AsyncGRPOTrainer` keeps its running requests and their KV, as it does without pydist. Other
    trainers that have a sync of their own, such as `OnlineDPOTrainer`, go on using that.

    Args:
        options: Keyword arguments of `connect_engines`, such as `api_key` or `lora`; and those of
            `Engines.update` but `version`, such as `in_flight`.

    Raises:
        PydistError: An option is unknown, or TRL is missing, or does not sync weights as 1.20 does.

    Example:
        >>> pydist.use_in_trl()  # doctest: +SKIP
    """
    sorted_options = TrlOptions.of(options)
    try:
        module: Any = importlib.import_module(GENERATION_MODULE)
        generation = module.VLLMGeneration
        sync = generation.sync_weights
        init = generation._init_vllm
        # The module has an `LLM` only if vLLM is installed.
        _ = module.LLM, module.VLLMClient.init_communicator
    except (ImportError, AttributeError) as error:
        raise PydistError(f"use_in_trl needs vLLM, and TRL as of 1.20: {error}") from error
    TRL.require(WEIGHTS_SLEEPING)
    generation.pydist_options = sorted_options
    if sync is not _sync_weights:
        generation.sync_weights = _sync_weights
        generation._init_vllm = partialmethod(_init_vllm, module, init)
    # Where this cannot be imported, the user cannot make that trainer either.
    with suppress(ImportError):
        trainer_class = importlib.import_module(ASYNC_MODULE).AsyncGRPOTrainer
        serve_async_trainer(trainer_class, sorted_options)
