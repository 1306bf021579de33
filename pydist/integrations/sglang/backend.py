"""What runs in each SGLang worker, all of which are schedulers: a pause, and pydist's `Worker`.

SGLang has one pause, and does not know whose it is. So while pydist has paused a scheduler, the
user's pauses and resumes are only noted, and take effect when pydist resumes it.
"""

import json
import logging
from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import (
    ContinueGenerationReqInput,
    PauseGenerationReqInput,
    PluginWeightUpdateReqOutput,
    ResumeMemoryOccupationReqInput,
)
from sglang.srt.runtime_context import get_parallel

from pydist.integrations.sglang.adapter_queue import AdapterQueue, has_begun
from pydist.integrations.sglang.adapter_slots import SglangAdapters
from pydist.integrations.sglang.compat import SCHEDULER, SGLANG
from pydist.integrations.sglang.drafts import drafts_of
from pydist.integrations.sglang.fence import SglangFence
from pydist.integrations.sglang.receiver import SglangReceiver
from pydist.integrations.sglang.step_in_flight import StepInFlight
from pydist.serving.protocol.commands import Command, WorkerReport
from pydist.serving.unavailable import TORN
from pydist.serving.worker.worker import Worker


class SglangBackend:
    """pydist's part of one worker. The frontend calls its public methods by their names."""

    def __init__(self, scheduler: Any) -> None:
        SGLANG.require(*SCHEDULER)
        self._scheduler = scheduler
        self._updater = scheduler.weight_updater
        self._receiver = SglangReceiver(scheduler.tp_worker.model_runner, self._updater)
        parallel = get_parallel()
        # With dp attention, the dp ranks lie within one tp group.
        replica = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
        self._number = replica * parallel.tp_size + parallel.tp_rank
        self._worker = Worker(self._receiver, self._number, drafts_of(self._updater))
        self._is_paused_by_user: bool | None = None
        """What `resume` goes back to. It is None unless pydist has paused the scheduler."""
        self._fence = SglangFence(scheduler)
        self._step_in_flight = StepInFlight(scheduler)
        self._is_rejecting = False
        scheduler._add_request_to_queue = partial(self._enqueue, scheduler._add_request_to_queue)

    @cached_property
    def adapters(self) -> SglangAdapters:
        return SglangAdapters(self._scheduler, self._receiver, self._number)

    @cached_property
    def adapter_queue(self) -> AdapterQueue:
        return AdapterQueue(self._scheduler, self._fence, self._retract)

    def _enqueue(
        self, enqueue: Callable[..., None], request: Any, *more: Any, **options: Any
    ) -> None:
        """Takes the place of the scheduler's way into its queue, for new and retracted requests."""
        if self._is_rejecting:
            # This one had passed the frontend's gate before the engine tore.
            self._scheduler._abort_unavailable(request, message=TORN)
            return
        self._fence.salt(request)
        enqueue(request, *more, **options)

    def sleeping_tags(self) -> list[str]:
        return sorted(self._updater.offload_tags)

    def freeze(self) -> None:
        """Stop until `resume`, and leave all requests and caches as they are."""
        self._stop("in_place")
        self._step_in_flight.keep_label()

    def pause_keeping_kv(self, salt: str) -> None:
        """Stop, and keep later requests from what has been cached."""
        self._is_rejecting = False
        self.freeze()
        self._fence.put_up(salt=salt)

    def pause(self, aborts: bool, salt: str | None) -> tuple[bool, bool]:
        """Stop, put the running requests back in the queue or abort them, and empty the cache.

        SGLang will not empty it while a grammar compiles, or while KV is on its way to the host.
        With a `salt`, a fence then does as well.

        Returns whether the old KV is out of reach, and whether any request has tokens already.
        """
        scheduler = self._scheduler
        self._is_rejecting = False
        self._stop("retract")
        if aborts:
            self._abort_begun_requests()
        has_answers_begun = any(request.output_ids for request in scheduler.waiting_queue)
        is_flushed = scheduler.flush_cache(empty_cache=False)
        if not is_flushed and salt:
            self._fence.put_up(salt=salt)
        return is_flushed or bool(salt), has_answers_begun

    def reject_requests(self) -> None:
        """Cut short the requests that have begun, and refuse the others and all that come."""
        scheduler = self._scheduler
        # A request in a running batch would end only with its next step.
        self._stop("retract")
        self._abort_begun_requests()
        self._is_rejecting = True
        for request in [*scheduler.waiting_queue, *scheduler.grammar_manager.grammar_queue]:
            scheduler._abort_unavailable(request, message=TORN)

    def _abort_begun_requests(self) -> None:
        # SGLang's own abort by id would also end every request whose id begins with that one.
        for request in list(filter(has_begun, self._scheduler.waiting_queue)):
            self._scheduler.request_retirer.abort(request)

    def _retract(self) -> None:
        """Put the running requests back in the queue, and stay as paused as before."""
        is_stopped = self._is_paused_by_user is not None
        self._stop("retract")
        if not is_stopped:
            self.resume()

    def _stop(self, mode: str) -> None:
        """Pause the scheduler in one of SGLang's modes, and set the user's pause aside."""
        state = self._scheduler.pause_state
        is_paused_by_user = self._is_paused_by_user
        if is_paused_by_user is None:
            is_paused_by_user = state.paused
        self._scheduler.pause_generation(PauseGenerationReqInput(mode=mode))
        self._is_paused_by_user = is_paused_by_user

        # These hide the state's own methods, until `resume` deletes them.
        state.pause = partial(self._note_user_pause, True)
        state.resume = partial(self._note_user_pause, False)

    def _note_user_pause(self, is_paused: bool) -> None:
        self._is_paused_by_user = is_paused

    def resume(self) -> None:
        """End pydist's pause, if there is one. A scheduler that its user has paused stays so."""
        is_paused_by_user = self._is_paused_by_user
        if is_paused_by_user is None:
            return
        self._is_paused_by_user = None
        self._is_rejecting = False
        scheduler = self._scheduler
        del scheduler.pause_state.pause, scheduler.pause_state.resume

        resumes = [] if is_paused_by_user else [ContinueGenerationReqInput(torch_empty_cache=False)]
        if "kv_cache" in self._updater.offload_tags and scheduler.waiting_queue:
            # The requests must wait for their KV cache, so the gate keeps the resume until then.
            resumes = list(scheduler.kv_release_gate.admit(resumes))
        for request in resumes:
            scheduler.continue_generation(request)

    def invalidate(self) -> None:
        self._worker.invalidate()

    def handle(self, text: str, has_slept: bool) -> WorkerReport:
        """Handle the JSON of a command for the workers, with the weights awake."""
        command = Command.model_validate_json(text)
        worker = self.adapters.worker_for(command.adapter) if command.adapter else self._worker
        if command.name != "leave" and "weights" in self._updater.offload_tags:
            request = ResumeMemoryOccupationReqInput(tags=["weights"])
            try:
                self._updater.resume_memory_occupation(request)
            except Exception:
                # The trainer is waiting for the workers, and stops when they leave.
                leave = command.model_copy(update={"name": "leave"})
                worker.handle(leave, has_slept=has_slept)
                raise
        self._scheduler.wait_for_launched_forward()
        return worker.handle(command, has_slept=has_slept)


def handle_in_worker(scheduler: Any, payload: dict[str, Any]) -> Any:
    """Call the method of `SglangBackend` that `payload` names, with the arguments that it has.

    The name may be that of a part's method, as in "adapters.forget".

    SGLang sends only the first worker's reply, so that has the results of all. Nothing is raised,
    since an exception would end the scheduler.
    """
    arguments = dict(payload)
    result = None
    failure = None
    try:
        if not hasattr(scheduler, "pydist_backend"):
            scheduler.pydist_backend = SglangBackend(scheduler)
        method = attrgetter(arguments.pop("call"))(scheduler.pydist_backend)
        result = method(**arguments)
    except Exception as error:
        logging.getLogger("pydist").exception("this worker could not %s", payload["call"])
        failure = f"{type(error).__name__}: {error}"

    results, failures = zip(*control_request_all_gather_object((result, failure)), strict=True)
    first_failure = next(filter(None, failures), None)
    if first_failure:
        return PluginWeightUpdateReqOutput(success=False, message=first_failure)
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(results))
