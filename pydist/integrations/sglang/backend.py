"""What runs in each SGLang worker, all of which are schedulers: a pause, and pydist's `Worker`.

SGLang has one pause, and does not know whose it is. So while pydist has paused a scheduler, the
user's pauses and resumes are only noted, and take effect when pydist resumes it.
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


class SglangBackend:
    """pydist's part of one worker. The frontend calls its public methods by their names."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._updater = scheduler.weight_updater
        receiver = SglangReceiver(scheduler.tp_worker.model_runner, self._updater)
        parallel = get_parallel()
        # With dp attention, the dp ranks lie within one tp group.
        replica = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
        self._worker = Worker(receiver, replica * parallel.tp_size + parallel.tp_rank)
        self._is_paused_by_user: bool | None = None
        """What `resume` goes back to. It is None unless pydist has paused the scheduler."""

    def is_asleep(self) -> bool:
        return "kv_cache" in self._updater.offload_tags

    def sleeping_tags(self) -> list[str]:
        return sorted(self._updater.offload_tags)

    def pause(self) -> tuple[bool, bool]:
        """Put the running requests back in the queue, stop, and empty the cache.

        Returns whether the cache is empty, and whether any request has tokens already.
        """
        scheduler = self._scheduler
        state = scheduler.pause_state
        is_paused_by_user = self._is_paused_by_user
        if is_paused_by_user is None:
            is_paused_by_user = state.paused
        scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        self._is_paused_by_user = is_paused_by_user

        # These hide the state's own methods, until `resume` deletes them.
        state.pause = partial(self._note_user_pause, True)
        state.resume = partial(self._note_user_pause, False)
        has_begun_requests = any(request.output_ids for request in scheduler.waiting_queue)
        return scheduler.flush_cache(empty_cache=False), has_begun_requests

    def _note_user_pause(self, is_paused: bool) -> None:
        self._is_paused_by_user = is_paused

    def resume(self) -> None:
        """End pydist's pause, if there is one. A scheduler that its user has paused stays so."""
        is_paused_by_user = self._is_paused_by_user
        if is_paused_by_user is None:
            return
        self._is_paused_by_user = None
        scheduler = self._scheduler
        del scheduler.pause_state.pause, scheduler.pause_state.resume

        resumes = [] if is_paused_by_user else [ContinueGenerationReqInput(torch_empty_cache=False)]
        if self.is_asleep() and scheduler.waiting_queue:
            # The requests must wait for their KV cache, so the gate keeps the resume until then.
            resumes = list(scheduler.kv_release_gate.admit(resumes))
        for request in resumes:
            scheduler.continue_generation(request)

    def invalidate(self) -> None:
        self._worker.invalidate()

    def handle(self, text: str, has_slept: bool) -> WorkerReport:
        """Handle the JSON of a join, a stage, a write or a leave, with the weights awake."""
        command = Command.model_validate_json(text)
        if command.name != "leave" and "weights" in self._updater.offload_tags:
            request = ResumeMemoryOccupationReqInput(tags=["weights"])
            try:
                self._updater.resume_memory_occupation(request)
            except Exception:
                # The trainer is waiting for the workers, and stops when they leave.
                leave = command.model_copy(update={"name": "leave"})
                self._worker.handle(leave, has_slept=has_slept)
                raise
        self._scheduler.wait_for_launched_forward()
        return self._worker.handle(command, has_slept=has_slept)


def handle_in_worker(scheduler: Any, payload: dict[str, Any]) -> Any:
    """Call the method of `SglangBackend` that `payload` names, with the arguments that it has.

    SGLang sends only the first worker's reply, so that has the results of all. Nothing is raised,
    since an exception would end the scheduler.
    """
    arguments = dict(payload)
    result = None
    failure = None
    try:
        if not hasattr(scheduler, "pydist_backend"):
            scheduler.pydist_backend = SglangBackend(scheduler)
        method = getattr(scheduler.pydist_backend, arguments.pop("call"))
        result = method(**arguments)
    except Exception as error:
        logging.getLogger("pydist").exception("this worker could not %s", payload["call"])
        failure = f"{type(error).__name__}: {error}"

    results, failures = zip(*control_request_all_gather_object((result, failure)), strict=True)
    first_failure = next(filter(None, failures), None)
    if first_failure:
        return PluginWeightUpdateReqOutput(success=False, message=first_failure)
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(results))
