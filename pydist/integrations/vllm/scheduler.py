"""What runs in vLLM's `EngineCore`: the state machine, and its control of the scheduler.

vLLM has one pause, and does not know whose it is. So while pydist has paused the engine, the user's
pauses and resumes are only noted, and take effect when it resumes.
"""

import inspect
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pydist.core.errors import PydistError
from pydist.integrations.vllm.backend import obey
from pydist.integrations.vllm.settings import Settings
from pydist.serving.envelope import answer
from pydist.serving.protocol.machine import FROZEN, EngineStateMachine
from pydist.serving.protocol.commands import Command, InFlight, Lockstep, Profile, WorkerReport

_WHILE_DRAINING = ("schedule", "get_num_unfinished_requests")


class _Pause(NamedTuple):
    state: Any
    rejects: bool
    """Whether new requests get 503. Otherwise they wait."""


def _admitting_preempted(
    scheduler: Any, method: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """vLLM drains only requests that hold blocks. One that was preempted has tokens, and none."""
    waiting = scheduler.waiting
    if scheduler.pause_state != PauseState.PAUSED_NEW or not any(
        x.num_output_tokens for x in waiting
    ):
        return method(*args, **options)
    waiting.remove_requests(unstarted := [x for x in waiting if not x.num_output_tokens])
    scheduler._pause_state = PauseState.UNPAUSED
    try:
        return method(*args, **options)
    finally:
        scheduler._pause_state = PauseState.PAUSED_NEW
        for request in unstarted:
            waiting.add_request(request)


def _lockstep(parallel: Any) -> Lockstep | None:
    """The dp ranks of a mixture of experts compute for one another. Other models have dp=1 here."""
    if parallel.data_parallel_size == 1:
        return None
    name = f"{parallel.data_parallel_master_ip}:{parallel.data_parallel_rpc_port}"
    return Lockstep(name=name, workers=parallel.world_size_across_dp)


class VllmScheduler:
    def __init__(self, core: Any, instance: str) -> None:
        (settings := Settings.model_validate(core.vllm_config)).examine()
        assert settings.model is not None
        parallel = core.vllm_config.parallel_config
        is_own_worker = parallel.distributed_executor_backend == "external_launcher"
        profile = Profile(
            instance=instance,
            workers=1 if is_own_worker else parallel.world_size_across_dp,
            dtype=settings.model.dtype,
            replica_key=settings.replica_key,
            lockstep=None if is_own_worker else _lockstep(parallel),
        )
        self.machine, self._core, self._scheduler = (
            EngineStateMachine(profile, self),
            core,
            core.scheduler,
        )
        self._users: _Pause | None = None
        """How its user has left it, while pydist has paused it."""
        self._drain: object = None
        self._pausing: Future[None] | None = None
        self._has_slept = False
        self._pause, self._resume, self._sleep = (
            core.pause_scheduler,
            core.resume_scheduler,
            core.sleep,
        )
        core.pause_scheduler, core.resume_scheduler = self._user_pauses, self._user_resumes
        core.sleep = self._user_sleeps
        # A core in the trainer's own process runs only when it is called, and rejects nothing.
        self._has_loop = hasattr(core, "input_queue")
        self._can_reject = hasattr(core, "reject_new_requests")
        """Before 0.33, requests wait out a pause."""
        self._is_barred = False
        if self._can_reject:
            core.pause_generation = partial(self._user_pauses_generation, core.pause_generation)
        elif self._has_loop:
            core._reject_add_in_shutdown = partial(self._rejects, core._reject_add_in_shutdown)

    def _rejects(self, otherwise: Callable[[Any], bool], request: Any) -> bool:
        if self._is_barred:
            self._core._send_error_outputs_to_client([request.request_id], request.client_index)
        return self._is_barred or otherwise(request)

    def _user_pauses(self, mode: str = "abort", *args: Any, **options: Any) -> Any:
        if self._users:
            state = PauseState.PAUSED_ALL if mode == "keep" else PauseState.PAUSED_NEW
            self._users = self._users._replace(state=state)
            mode = "keep" if mode == "wait" and not self._drain else mode
        return self._pause(mode, *args, **options)

    def _user_pauses_generation(
        self, pause: Callable[..., Any], mode: str = "abort", clear_cache: bool = True
    ) -> Any:
        ours, result = self._core.reject_new_requests, pause(mode, clear_cache)
        if self._users:
            self._users = self._users._replace(rejects=self._core.reject_new_requests)
            self._core.reject_new_requests = ours
        return result

    def _user_resumes(self) -> None:
        if self._users:
            self._users = _Pause(PauseState.UNPAUSED, False)
        else:
            self._resume()

    def _user_sleeps(self, level: int = 1, mode: str = "abort", *args: Any, **options: Any) -> Any:
        self._has_slept |= level > 0
        if level > 1:
            self.machine.forget_version()
        return self._sleep(level, mode, *args, **options)

    def _has_begun_requests(self) -> bool:
        requests = self._scheduler.requests.values()
        return any(x.num_output_tokens and not x.is_finished() for x in requests)

    def _set_drain(self, drain: object) -> None:
        self._drain = drain
        for name in _WHILE_DRAINING:
            vars(self._scheduler).pop(name, None)
            if drain:
                method = getattr(self._scheduler, name)
                setattr(
                    self._scheduler, name, partial(_admitting_preempted, self._scheduler, method)
                )

    def pause(self, in_flight: InFlight, then: Callable[[str | None], None]) -> None:
        core, scheduler = self._core, self._scheduler
        rejects = self._can_reject and core.reject_new_requests
        self._users = users = self._users or _Pause(scheduler.pause_state, rejects)
        if self._can_reject and users.state == PauseState.UNPAUSED and in_flight != "keep":
            core.reject_new_requests = True
        is_frozen = users.state == PauseState.PAUSED_ALL or core.model_executor.is_sleeping
        mode = "keep" if in_flight == "wait" and (is_frozen or not self._has_loop) else in_flight
        self._set_drain(drain := object() if mode == "wait" else None)

        # The cache of processed images owes nothing to the weights, and has a twin in the server.
        can_spare = "reset_mm_cache" in inspect.signature(self._pause).parameters

        def paused(future: Future[None] | None) -> None:
            if is_wanted := self._users and self._drain is drain:
                self._set_drain(None)
                scheduler.set_pause_state(PauseState.PAUSED_ALL)
            try:
                if future:
                    future.result()
                if is_wanted and not can_spare:
                    self._clear_caches()
            except Exception as error:
                then(f"it could not pause: {error}")
            else:
                then(FROZEN if in_flight == "wait" and self._has_begun_requests() else None)

        options = {"reset_mm_cache": False} if can_spare else {"clear_cache": False}
        self._pausing = self._pause(mode, **options)
        if self._pausing:
            self._pausing.add_done_callback(paused)
        else:
            paused(None)

    def _clear_caches(self) -> None:
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise PydistError("its prefix cache could not be emptied")
        self._core.reset_encoder_cache()

    def _unpause(self, _: object = None) -> None:
        """Cores in lockstep first agree to pause. Once they have, they resume only when idle."""
        core = self._core
        if self._users:
            return
        if getattr(core, "pending_pause", False):
            core.pending_pause = False
            self._scheduler.set_pause_state(PauseState.UNPAUSED)
        elif (
            getattr(core, "ignore_start_dp_wave", False) and core.engines_running and self._pausing
        ):
            self._pausing.add_done_callback(self._unpause)
        else:
            self._resume()

    def resume(self) -> None:
        assert self._users is not None
        self._set_drain(None)
        (state, rejects), self._users, self._is_barred = self._users, None, False
        if state == PauseState.UNPAUSED:
            self._unpause()
        else:
            self._scheduler.set_pause_state(state)
        if self._can_reject:
            self._core.reject_new_requests = rejects

    def bar(self) -> None:
        self._is_barred = True
        if self._can_reject:
            self._core.reject_new_requests = True
        if self._has_loop:
            requests = self._scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            self._core._send_abort_outputs(requests)

    def label(self, version: int | str) -> None:
        if hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(str(version))

    def on_workers(self, order: Command) -> list[WorkerReport]:
        executor = self._core.model_executor
        if order.name != "leave" and "weights" in executor.sleeping_tags:
            try:
                executor.wake_up(["weights"])  # The core's own `wake_up` may also resume.
            except Exception:  # The trainer is waiting for the workers.
                self.on_workers(order.model_copy(update={"name": "leave"}))
                raise
        found = executor.collective_rpc(obey, args=(order.model_dump_json(), self._has_slept))
        self._has_slept &= order.name != "write"
        return [WorkerReport(*report) for report in found]


def take_order(core: Any, text: str) -> dict[str, Any] | Future[dict[str, Any]]:
    """The reply to an order. That to a pause may be a future, which vLLM's core waits for."""

    def machine_of(instance: str) -> EngineStateMachine:
        if not hasattr(core, "pydist_scheduler"):
            core.pydist_scheduler = VllmScheduler(core, instance)
        machine: EngineStateMachine = core.pydist_scheduler.machine
        return machine

    reply = Future[dict[str, Any]]()
    answer(text, machine_of, reply.set_result)
    return reply.result() if reply.done() else reply
