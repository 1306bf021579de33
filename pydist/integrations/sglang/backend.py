"""What runs in each SGLang worker, all of which are schedulers: a pause, and the `Worker`.

SGLang has one pause, and does not know whose it is. So while pydist holds the scheduler, the user's
pauses and resumes are only noted, and take effect when it goes on.
"""

import json
import logging
from functools import partial
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import (
    ContinueGenerationReqInput,
    PauseGenerationReqInput,
    PluginWeightUpdateReqOutput,
    ResumeMemoryOccupationReqInput,
)
from sglang.srt.runtime_context import get_parallel

from pydist.integrations.sglang.receiver import SglangReceiver
from pydist.serving.protocol.commands import Command, WorkerReport
from pydist.serving.worker.worker import Worker


class Backend:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._updater = scheduler, scheduler.weight_updater
        parallel = get_parallel()
        receiver = SglangReceiver(scheduler.tp_worker.model_runner, self._updater)
        replica = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
        self._worker = Worker(receiver, replica * parallel.tp_size + parallel.tp_rank)
        self._is_paused_by_user: bool | None = None
        """None, unless pydist holds it."""

    def is_asleep(self) -> bool:
        return "kv_cache" in self._updater.offload_tags

    def hold(self) -> tuple[bool, bool]:
        """Returns whether its cache is empty, and whether any request has tokens already."""
        scheduler, state = self._scheduler, self._scheduler.pause_state
        is_paused = state.paused if self._is_paused_by_user is None else self._is_paused_by_user
        scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        self._is_paused_by_user = is_paused
        note = partial(setattr, self, "_is_paused_by_user")
        state.pause, state.resume = partial(note, True), partial(note, False)
        has_begun = any(request.output_ids for request in scheduler.waiting_queue)
        return scheduler.flush_cache(empty_cache=False), has_begun

    def go_on(self) -> None:
        if self._is_paused_by_user is None:
            return
        scheduler, is_paused, self._is_paused_by_user = (
            self._scheduler,
            self._is_paused_by_user,
            None,
        )
        del scheduler.pause_state.pause, scheduler.pause_state.resume
        orders = [] if is_paused else [ContinueGenerationReqInput(torch_empty_cache=False)]
        if self.is_asleep() and scheduler.waiting_queue:  # They must wait for their KV cache.
            orders = list(scheduler.kv_release_gate.admit(orders))
        for order in orders:
            scheduler.continue_generation(order)

    def invalidate(self) -> None:
        self._worker.invalidate()

    def handle(self, text: str, has_slept: bool) -> WorkerReport:
        order = Command.model_validate_json(text)
        if order.name != "leave" and "weights" in self._updater.offload_tags:
            request = ResumeMemoryOccupationReqInput(tags=["weights"])
            try:
                self._updater.resume_memory_occupation(request)
            except Exception:  # The trainer is waiting for the workers.
                self._worker.handle(order.model_copy(update={"name": "leave"}), has_slept=has_slept)
                raise
        self._scheduler.wait_for_launched_forward()
        return self._worker.handle(order, has_slept=has_slept)


def take_request(scheduler: Any, payload: dict[str, Any]) -> Any:
    """Only the first worker's reply is sent, so it has those of all. An exception would end it."""
    arguments, result, failure = dict(payload), None, None
    try:
        if not hasattr(scheduler, "pydist_backend"):
            scheduler.pydist_backend = Backend(scheduler)
        result = getattr(scheduler.pydist_backend, arguments.pop("call"))(**arguments)
    except Exception as error:
        logging.getLogger("pydist").exception("this worker could not %s", payload["call"])
        failure = f"{type(error).__name__}: {error}"
    results, failures = zip(*control_request_all_gather_object((result, failure)), strict=True)
    failure = next(filter(None, failures), None)
    return PluginWeightUpdateReqOutput(success=not failure, message=failure or json.dumps(results))
