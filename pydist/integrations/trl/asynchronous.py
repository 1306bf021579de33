"""What `use_in_trl` puts in place of the weight sync of TRL's `AsyncGRPOTrainer`.

That trainer generates all the time, from a process of its own: the *rollout loop*. Its own sync
pauses the server, gathers and broadcasts every tensor, and keeps the running requests' KV. So an
update here keeps that KV too, unless the user says otherwise.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial, wraps
from typing import Any

from pydist._warnings import warn
from pydist.integrations.trl.compat import ASYNC_NAMES, SELECT_ADAPTER_SYNC, TRL
from pydist.integrations.trl.options import TrlOptions, log_report
from pydist.serving.http import url_of
from pydist.serving.trainer.connect import connect_engines
from pydist.serving.trainer.engines import Engines, why_kv_cannot_be_kept
from pydist.shell.helpers.collectives import share

# In the rollout loop's process


class _ServerInfoReply:
    """An aiohttp reply of vLLM's /server_info, as far as the rollout loop reads one."""

    def __init__(self, server_info: dict[str, Any]) -> None:
        self._server_info = server_info

    def raise_for_status(self) -> None:
        pass

    async def json(self) -> dict[str, Any]:
        return {"vllm_config": self._server_info}


class _InformedSession:
    """An aiohttp session that answers for /server_info, which needs vLLM's development mode."""

    def __init__(self, session: Any, server_info: dict[str, Any]) -> None:
        self._session = session
        self._server_info = server_info

    @asynccontextmanager
    async def get(self, url: str, **options: Any) -> AsyncIterator[Any]:
        if url.endswith("/server_info"):
            yield _ServerInfoReply(self._server_info)
        else:
            async with self._session.get(url, **options) as reply:
                yield reply


def _make_loop(loop_class: Any, server_info: dict[str, Any], /, **options: Any) -> Any:
    """A rollout loop whose check of the server's sampling settings is given `server_info`."""
    loop = loop_class(**options)
    check = loop._check_sampling_replay

    async def check_informed() -> None:
        session = loop.session
        loop.session = _InformedSession(session, server_info)
        try:
            await check()
        finally:
            loop.session = session

    loop._check_sampling_replay = check_informed
    return loop


# In the trainer's


def _update_options(options: TrlOptions, engines: Engines) -> dict[str, Any]:
    """The user's options for `update`, and TRL's own habits where those are silent."""
    chosen = {"in_flight": "keep"} | options.of_update
    if "drain_timeout" in options.of_update:
        chosen = {"in_flight": "wait"} | options.of_update
    if chosen["in_flight"] != "keep" or "keep_kv_cache" in chosen:
        return chosen
    objection = why_kv_cannot_be_kept(engines)
    if objection:
        message = f"running requests will compute their KV again after each update: {objection}"
        warn(message, RuntimeWarning)
    return chosen | {"keep_kv_cache": objection is None}


def _choose_lora(trainer: Any, model: Any) -> bool:
    """In the main process: send a LoRA by itself if TRL would, unless the user has chosen.

    Returns False, so that TRL sends no adapter through files.
    """
    options: TrlOptions = trainer.pydist_options
    if "lora" not in options.of_connect:
        trainer.vllm_client.wait_for_server_ready()
        server_info = options.server_info(url_of(trainer.args.vllm_server_base_url))
        if TRL.get(SELECT_ADAPTER_SYNC)(server_info, model, trainer.args):
            trainer.pydist_lora = {"lora": "adapter"}
    return False


def _connect(trainer: Any) -> None:
    """Collective. Connect a trainer that has sharded its model, and has no rollout loop yet."""
    options: TrlOptions = trainer.pydist_options
    options = options._replace(of_connect=options.of_connect | share(trainer.pydist_lora))
    url = url_of(trainer.args.vllm_server_base_url)
    is_main = trainer.accelerator.is_main_process
    if is_main:
        trainer.vllm_client.wait_for_server_ready()
    trainer.accelerator.wait_for_everyone()
    engines = connect_engines(url, trainer.model, **options.of_connect)
    trainer.pydist_update = partial(engines.update, **_update_options(options, engines))
    trainer.pydist_engines = engines

    if is_main:
        worker = trainer.rollout_worker
        worker._loop_cls = partial(_make_loop, worker._loop_cls, options.server_info(url))
        if options.adapter_name:
            worker._loop_kwargs["model_name"] = options.adapter_name


def _sync_weights(trainer: Any, began: float) -> tuple[float, float, float]:
    """Collective. Returns when the pause, the barrier and the transfer ended, for TRL's metrics."""
    if not hasattr(trainer, "pydist_engines"):
        _connect(trainer)
    # Only the main process counts the versions.
    version = share(trainer.model_version + 1)
    log_report(trainer, trainer.pydist_update(version=version))

    # The loop stamps its samples with this, so it must not get ahead of the server.
    trainer.model_version = version
    if trainer.rollout_worker:
        trainer.rollout_worker.update_model_version(version)
    return began, began, time.time()


def _without_own_sync(init: Callable[..., None]) -> Callable[..., None]:
    """The trainer's constructor, with pydist's sync in place of TRL's NCCL group."""

    @wraps(init)
    def init_for_pydist(trainer: Any, *arguments: Any, **options: Any) -> None:
        TRL.require(*ASYNC_NAMES)
        # A later call of `use_in_trl` is for later trainers.
        trainer.pydist_options = type(trainer).pydist_options
        trainer.pydist_lora = {}
        trainer._init_lora_sync = partial(_choose_lora, trainer)
        trainer._sync_weight_merged = partial(_sync_weights, trainer)
        init(trainer, *arguments, **options)
        trainer.weight_transfer = None

    return init_for_pydist


def serve_async_trainer(trainer_class: Any, options: TrlOptions) -> None:
    """Have every `AsyncGRPOTrainer` that is made from now on update its server through pydist."""
    if not hasattr(trainer_class, "pydist_options"):
        trainer_class.__init__ = _without_own_sync(trainer_class.__init__)
    trainer_class.pydist_options = options
