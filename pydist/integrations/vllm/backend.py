"""The weight-transfer backend inside each vLLM worker.

Nothing here raises. After one worker's exception, vLLM reads every later reply of the others one
call late.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.utils import nccl

from pydist._patching import replaced_in_this_thread
from pydist.integrations.vllm import compat
from pydist.integrations.vllm.compat import VLLM
from pydist.integrations.vllm.drafts import drafts_of
from pydist.integrations.vllm.receiver import VllmReceiver
from pydist.serving.protocol.commands import Command, WorkerReport
from pydist.serving.worker.worker import Worker


class VllmBackend(WeightTransferEngine):  # type: ignore[misc]
    """What vLLM makes in each worker for the backend "pydist". It only keeps pydist's `Worker`.

    vLLM's own calls of a backend cannot reply, so they do nothing here. Commands come by
    `handle_command`, which can.
    """

    init_info_cls = update_info_cls = dict
    supports_draft_weight_update = False
    worker: Worker | None = None

    def _do_nothing(self, *_: object) -> None:
        pass

    init_transfer_engine = receive_weights = trainer_send_weights = _do_nothing
    start_weight_update = finish_weight_update = _do_nothing

    def shutdown(self) -> None:
        if self.worker:
            self.worker.leave()


def _worker_number(parallel: Any) -> int:
    """A worker's index among those behind one URL, from vLLM's parallel config."""
    if parallel.distributed_executor_backend == "external_launcher":
        return 0
    if parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb:
        core = parallel.data_parallel_rank_local
    else:
        core = parallel.data_parallel_index
    return int(core * parallel.world_size + parallel.rank)


def _invalidate_and_call(
    worker: Worker, method: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    worker.invalidate()
    return method(*arguments, **options)


def _make_worker(vllm_worker: Any) -> Worker:
    """Make pydist's worker, and have it told before vLLM frees or replaces the weights."""
    config = vllm_worker.vllm_config
    receiver = VllmReceiver(vllm_worker.weight_transfer_engine.model, config, vllm_worker.device)
    worker = Worker(receiver, _worker_number(config.parallel_config), drafts_of(vllm_worker))
    for name in ("sleep", "reload_weights"):
        method = getattr(vllm_worker, name)
        setattr(vllm_worker, name, partial(_invalidate_and_call, worker, method))
    return worker


def _worker_for(vllm_worker: Any, adapter: str) -> Worker:
    """The worker of an adapter, or with "", that of the base model."""
    if adapter:
        # This imports vLLM's LoRA layers, which an engine without LoRA need not load.
        from pydist.integrations.vllm.adapter_slots import adapters_of

        number = _worker_number(vllm_worker.vllm_config.parallel_config)
        return adapters_of(vllm_worker, number).worker_for(adapter)
    backend: VllmBackend = vllm_worker.weight_transfer_engine
    if not backend.worker:
        backend.worker = _make_worker(vllm_worker)
    return backend.worker


def start_weight_update(vllm_worker: Any) -> None:
    start = vllm_worker.start_weight_update
    if "is_checkpoint_format" in inspect.signature(start).parameters:
        # vLLM 0.24 would by default begin a reload layer by layer.
        start(is_checkpoint_format=False)
    else:
        start()


def _kv_cache_left_mapped() -> AbstractContextManager[None]:
    """In this block, vLLM does not unmap its KV cache to make room for a reload by layers."""
    release = VLLM.find(compat.RELEASE_KV_CACHE)
    if release is None:
        return nullcontext()
    owner = sys.modules[release.__module__]
    return replaced_in_this_thread(owner, release.__name__, lambda *_, **__: False)


def handle_command(vllm_worker: Any, text: str, has_slept: bool) -> tuple[object, ...]:
    """Handle a command's JSON, and return the fields of a `WorkerReport`."""
    worker = None
    report = WorkerReport()
    try:
        command = Command.model_validate_json(text)
        worker = _worker_for(vllm_worker, command.adapter)
        with ExitStack() as stack:
            if command.name == "write" and not command.adapter:
                with _kv_cache_left_mapped() if worker.writes_in_place else nullcontext():
                    start_weight_update(vllm_worker)
                stack.callback(vllm_worker.finish_weight_update)
            # Newer versions pin NCCL's variables, and the trainer would not have the same.
            unpinned_nccl_env = getattr(nccl, "unpinned_nccl_env", nullcontext)
            with set_current_vllm_config(vllm_worker.vllm_config), unpinned_nccl_env():
                report = worker.handle(command, has_slept=has_slept)
    except Exception as error:
        if worker:
            worker.leave()
        report = report._replace(failure=f"{type(error).__name__}: {error}")
    return tuple(report)
