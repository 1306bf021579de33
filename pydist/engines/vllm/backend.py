"""The weight-transfer backend inside each vLLM worker.

Nothing here raises. After one worker's exception, vLLM reads every later reply of the others one
call late.
"""

from contextlib import ExitStack
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.utils.nccl import unpinned_nccl_env

from pydist.core.serving.orders import Order, WorkerReport
from pydist.engines.vllm.receiver import VllmReceiver
from pydist.engines.worker import Worker


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """Orders come by `obey`, which can reply. vLLM's own calls cannot, and have nothing to do."""

    init_info_cls = update_info_cls = dict
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        parallel = self.parallel_config
        number = parallel.data_parallel_index * parallel.world_size + parallel.rank
        is_alone = parallel.distributed_executor_backend == "external_launcher"
        receiver = VllmReceiver(self.model, self.vllm_config, self.device)
        self.worker = Worker(receiver, 0 if is_alone else number)

    def _nothing(self, *_: object) -> None:
        pass

    init_transfer_engine = receive_weights = start_weight_update = finish_weight_update = _nothing

    def shutdown(self) -> None:
        self.worker.leave()


def obey(worker: Any, text: str, has_slept: bool) -> tuple[object, ...]:
    """`worker` is vLLM's. A write runs between its start and its finish of an update."""
    order, backend, report = (
        Order.model_validate_json(text),
        worker.weight_transfer_engine,
        WorkerReport(),
    )
    try:
        with ExitStack() as stack:
            if order.name == "write":
                worker.start_weight_update()
                stack.callback(worker.finish_weight_update)
            with set_current_vllm_config(backend.vllm_config), unpinned_nccl_env():
                report = backend.worker.obey(order, has_slept=has_slept)
    except Exception as error:
        backend.shutdown()
        report = report._replace(failure=f"{type(error).__name__}: {error}")
    return tuple(report)
