"""The weight-transfer backend inside each vLLM worker.

Nothing here raises. After one worker's exception, vLLM reads every later reply of the others one
call late.
"""

import inspect
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.utils import nccl

from pydist.integrations.vllm.receiver import VllmReceiver
from pydist.serving.protocol.commands import Command, WorkerReport
from pydist.serving.worker.worker import Worker


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """Orders come by `handle`, which can reply. vLLM's own calls cannot, and have nothing to do."""

    init_info_cls = update_info_cls = dict
    supports_draft_weight_update = False
    worker: Worker | None = None

    def _nothing(self, *_: object) -> None:
        pass

    init_transfer_engine = receive_weights = trainer_send_weights = _nothing
    start_weight_update = finish_weight_update = _nothing

    def shutdown(self) -> None:
        if self.worker:
            self.worker.leave()


def _number(parallel: Any) -> int:
    """Its place among the workers behind one URL."""
    if parallel.distributed_executor_backend == "external_launcher":
        return 0
    is_balanced_outside = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    core = (
        parallel.data_parallel_rank_local if is_balanced_outside else parallel.data_parallel_index
    )
    return int(core * parallel.world_size + parallel.rank)


def _start(worker: Any) -> None:
    """In 0.24, that would by default begin a reload layer by layer."""
    takes = inspect.signature(worker.start_weight_update).parameters
    worker.start_weight_update(**{x: False for x in ["is_checkpoint_format"] if x in takes})


def _spoiling(worker: Worker, method: Any, *arguments: Any, **options: Any) -> Any:
    worker.invalidate()
    return method(*arguments, **options)


def obey(worker: Any, text: str, has_slept: bool) -> tuple[object, ...]:
    """`worker` is vLLM's. A write runs between its start and its finish of an update."""
    backend, config, report = worker.weight_transfer_engine, worker.vllm_config, WorkerReport()
    try:
        order = Command.model_validate_json(text)
        if not backend.worker:
            receiver = VllmReceiver(backend.model, config, worker.device)
            backend.worker = Worker(receiver, _number(config.parallel_config))
            for name in ("sleep", "reload_weights"):
                setattr(worker, name, partial(_spoiling, backend.worker, getattr(worker, name)))
        with ExitStack() as stack:
            if order.name == "write":
                _start(worker)
                stack.callback(worker.finish_weight_update)
            with set_current_vllm_config(config), getattr(nccl, "unpinned_nccl_env", nullcontext)():
                report = backend.worker.handle(order, has_slept=has_slept)
    except Exception as error:
        backend.shutdown()
        report = report._replace(failure=f"{type(error).__name__}: {error}")
    return tuple(report)
