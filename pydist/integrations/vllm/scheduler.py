"""What runs in vLLM's `EngineCore`: the state machine, and its control of vLLM's scheduler.

vLLM has one pause, and does not know whose it is. So while pydist has paused the engine, the user's
pauses and resumes are only noted, and take effect when pydist resumes it.

vLLM's scheduler is in one of three states. UNPAUSED runs everything, PAUSED_NEW runs only the
requests that have begun, and PAUSED_ALL runs nothing. To *drain* is to stay in PAUSED_NEW until
those requests have ended.
"""

import inspect
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pydist.core.errors import PydistError
from pydist.integrations.vllm import compat
from pydist.integrations.vllm.backend import handle_in_worker
from pydist.integrations.vllm.compat import VLLM
from pydist.integrations.vllm.settings import VllmSettings
from pydist.integrations.vllm.timers import CoreTimers
from pydist.serving.envelope import handle_encoded
from pydist.serving.protocol.commands import (
    Activity,
    Command,
    InFlight,
    Lockstep,
    Profile,
    WorkerReport,
)
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.protocol.scheduler import REQUESTS_CANNOT_END, Pause

_METHODS_WRAPPED_IN_A_DRAIN = ("schedule", "get_num_unfinished_requests")


class _UserPause(NamedTuple):
    """How the user wants the engine: as pydist found it, or as they have set it since."""

    state: Any
    """A `PauseState`, which may be UNPAUSED."""
    rejects: bool
    """Whether new requests get 503. Otherwise they wait."""


def _admitting_preempted(
    scheduler: Any, method: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """Call a method of a draining scheduler so that it also counts and runs preempted requests.

    vLLM drains only the requests that hold KV blocks. One that was preempted has tokens from the
    old weights, and no blocks. So for this call the scheduler is unpaused, with only those waiting.
    """
    waiting = scheduler.waiting
    is_draining = scheduler.pause_state == PauseState.PAUSED_NEW
    if not is_draining or not any(request.num_output_tokens for request in waiting):
        return method(*args, **options)

    unstarted = [request for request in waiting if not request.num_output_tokens]
    waiting.remove_requests(unstarted)
    scheduler._pause_state = PauseState.UNPAUSED
    try:
        return method(*args, **options)
    finally:
        scheduler._pause_state = PauseState.PAUSED_NEW
        for request in unstarted:
            waiting.add_request(request)


def _profile_of(vllm_config: Any, instance: str) -> Profile:
    """An engine's profile. An engine that cannot be updated is refused."""
    settings = VllmSettings.model_validate(vllm_config)
    settings.examine()
    assert settings.model is not None
    parallel = vllm_config.parallel_config

    # With an external launcher, each rank of the trainer has a core with one worker.
    is_own_worker = parallel.distributed_executor_backend == "external_launcher"
    # The dp ranks of a mixture of experts compute for one another. Other models have dp=1 here.
    lockstep = None
    if parallel.data_parallel_size > 1 and not is_own_worker:
        name = f"{parallel.data_parallel_master_ip}:{parallel.data_parallel_rpc_port}"
        lockstep = Lockstep(name=name, workers=parallel.world_size_across_dp)
    return Profile(
        instance=instance,
        workers=1 if is_own_worker else parallel.world_size_across_dp,
        dtype=settings.model.dtype,
        replica_key=settings.replica_key,
        lockstep=lockstep,
    )


class VllmScheduler:
    """The `Scheduler` of one `EngineCore`. It wraps the core's own pause, resume and sleep."""

    def __init__(self, core: Any, instance: str) -> None:
        profile = _profile_of(core.vllm_config, instance)
        # A core in the trainer's own process runs only when it is called, and rejects nothing.
        self._has_loop = hasattr(core, "input_queue")
        # Before 0.33, a core has no switch for this, and requests wait out a pause.
        self._can_reject = hasattr(core, "reject_new_requests")
        VLLM.require(*compat.CORE)
        if not self._can_reject and self._has_loop:
            VLLM.require(*compat.CORE_THAT_CANNOT_REJECT)
        if profile.lockstep:
            VLLM.require(*compat.CORE_IN_LOCKSTEP)
        if not VLLM.is_older_than("0.35"):
            VLLM.require(compat.SET_WEIGHT_VERSION)

        self.machine = EngineStateMachine(profile, self)
        self._core = core
        self._timers = CoreTimers(core) if self._has_loop else None
        self._scheduler = core.scheduler
        self._user_pause: _UserPause | None = None
        """What `resume` goes back to. It is None unless pydist has paused the engine."""
        self._drain: object = None
        """A token for the drain that is going on, by which a superseded pause knows itself."""
        self._pausing: Future[None] | None = None
        self._has_slept = False
        self._is_rejecting = False

        self._core_pause = core.pause_scheduler
        self._core_resume = core.resume_scheduler
        self._core_sleep = core.sleep
        core.pause_scheduler = self._user_pauses
        core.resume_scheduler = self._user_resumes
        core.sleep = self._user_sleeps
        if self._can_reject:
            core.pause_generation = partial(self._user_pauses_generation, core.pause_generation)
        elif self._has_loop:
            core._reject_add_in_shutdown = partial(self._turns_away, core._reject_add_in_shutdown)

    # What takes the place of the core's own methods

    def _turns_away(self, core_turns_away: Callable[[Any], bool], request: Any) -> bool:
        """Whether a new request has been answered with an error, and is not to be added."""
        if not self._is_rejecting:
            return core_turns_away(request)
        self._core._send_error_outputs_to_client([request.request_id], request.client_index)
        return True

    def _user_pauses(self, mode: str = "abort", *args: Any, **options: Any) -> Any:
        if self._user_pause:
            state = PauseState.PAUSED_ALL if mode == "keep" else PauseState.PAUSED_NEW
            self._user_pause = self._user_pause._replace(state=state)
            # To wait would run requests, which is safe only while pydist is draining too.
            if mode == "wait" and not self._drain:
                mode = "keep"
        return self._core_pause(mode, *args, **options)

    def _user_pauses_generation(
        self, pause_generation: Callable[..., Any], mode: str = "abort", clear_cache: bool = True
    ) -> Any:
        was_rejecting = self._core.reject_new_requests
        result = pause_generation(mode, clear_cache)
        if self._user_pause:
            self._user_pause = self._user_pause._replace(rejects=self._core.reject_new_requests)
            self._core.reject_new_requests = was_rejecting
        return result

    def _user_resumes(self) -> None:
        if self._user_pause:
            self._user_pause = _UserPause(PauseState.UNPAUSED, rejects=False)
        else:
            self._core_resume()

    def _user_sleeps(self, level: int = 1, mode: str = "abort", *args: Any, **options: Any) -> Any:
        # Level 1 moves the weights to the host, and level 2 discards them.
        if level > 0:
            self._has_slept = True
        if level > 1:
            self.machine.forget_version()
        return self._core_sleep(level, mode, *args, **options)

    # What the state machine calls

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        if self._timers is None:
            # A core in the trainer's own process pauses at once, and cannot outlive the trainer.
            return lambda: None
        return self._timers.call_later(seconds, callback)

    def activity(self) -> Activity:
        executor = self._core.model_executor
        user_state = self._user_pause.state if self._user_pause else self._scheduler.pause_state
        return Activity(
            is_busy=bool(self._scheduler.requests),
            is_paused_by_user=user_state != PauseState.UNPAUSED,
            is_asleep=executor.is_sleeping,
            are_weights_asleep="weights" in executor.sleeping_tags,
        )

    def pause(self, pause: Pause, on_paused: Callable[[str | None], None]) -> None:
        core = self._core
        in_flight = pause.in_flight
        if self._user_pause is None:
            rejects = self._can_reject and core.reject_new_requests
            self._user_pause = _UserPause(self._scheduler.pause_state, rejects)
        user_state = self._user_pause.state
        if self._can_reject and user_state == PauseState.UNPAUSED and in_flight != "keep":
            core.reject_new_requests = True

        # Where nothing runs, a wait would never end. `_end_pausing` then refuses begun requests.
        is_frozen = user_state == PauseState.PAUSED_ALL or core.model_executor.is_sleeping
        mode = in_flight
        if in_flight == "wait" and (is_frozen or not self._has_loop):
            mode = "keep"
        drain = object() if mode == "wait" else None
        self._set_drain(drain)

        # The cache of processed images owes nothing to the weights, and has a twin in the server.
        # If vLLM's pause cannot spare that one, it clears none, and the others are cleared here.
        can_spare_images = "reset_mm_cache" in inspect.signature(self._core_pause).parameters
        options = {"reset_mm_cache": False} if can_spare_images else {"clear_cache": False}

        def finish(future: Future[None] | None) -> None:
            on_paused(
                self._end_pausing(future, drain, in_flight, clears_caches=not can_spare_images)
            )

        self._pausing = self._core_pause(mode, **options)
        if self._pausing:
            self._pausing.add_done_callback(finish)
        else:
            finish(None)

    def _end_pausing(
        self,
        future: Future[None] | None,
        drain: object,
        in_flight: InFlight,
        *,
        clears_caches: bool,
    ) -> str | None:
        """Once vLLM's own pause has ended, stop all requests. Returns why that has failed."""
        # A release, or another pause, may have come during the drain.
        is_still_wanted = self._user_pause is not None and self._drain is drain
        if is_still_wanted:
            self._set_drain(None)
            self._scheduler.set_pause_state(PauseState.PAUSED_ALL)
        try:
            if future:
                future.result()
            if is_still_wanted and clears_caches:
                self._clear_caches()
        except Exception as error:
            return f"it could not pause: {error}"
        if in_flight == "wait" and self._has_begun_requests():
            return REQUESTS_CANNOT_END
        return None

    def _has_begun_requests(self) -> bool:
        requests = self._scheduler.requests.values()
        return any(request.num_output_tokens and not request.is_finished() for request in requests)

    def _set_drain(self, drain: object) -> None:
        """Begin a drain, in which preempted requests run too, or with None, end it."""
        self._drain = drain
        scheduler = self._scheduler
        for name in _METHODS_WRAPPED_IN_A_DRAIN:
            vars(scheduler).pop(name, None)
            if drain:
                method = getattr(scheduler, name)
                setattr(scheduler, name, partial(_admitting_preempted, scheduler, method))

    def _clear_caches(self) -> None:
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise PydistError("its prefix cache could not be emptied")
        self._core.reset_encoder_cache()

    def resume(self) -> None:
        user_pause = self._user_pause
        assert user_pause is not None
        self._set_drain(None)
        self._user_pause = None
        self._is_rejecting = False
        if user_pause.state == PauseState.UNPAUSED:
            self._unpause()
        else:
            self._scheduler.set_pause_state(user_pause.state)
        if self._can_reject:
            self._core.reject_new_requests = user_pause.rejects

    def _unpause(self, _: object = None) -> None:
        """Make the core run, now or as soon as it can, unless pydist has paused it again."""
        if self._user_pause:
            return
        # Only cores in lockstep have these attributes. They first agree to pause, and once they
        # have, they can resume only when they are idle.
        core = self._core
        is_still_agreeing = getattr(core, "pending_pause", False)
        has_agreed = getattr(core, "ignore_start_dp_wave", False)
        if is_still_agreeing:
            core.pending_pause = False
            self._scheduler.set_pause_state(PauseState.UNPAUSED)
        elif has_agreed and core.engines_running and self._pausing:
            self._pausing.add_done_callback(self._unpause)
        else:
            self._core_resume()

    def reject_requests(self) -> None:
        self._is_rejecting = True
        if self._can_reject:
            self._core.reject_new_requests = True
        if self._has_loop:
            requests = self._scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            self._core._send_abort_outputs(requests)

    def set_label(self, version: int | str) -> None:
        if hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(str(version))

    def run_on_workers(self, command: Command) -> list[WorkerReport]:
        executor = self._core.model_executor
        if command.name != "leave" and "weights" in executor.sleeping_tags:
            try:
                # The core's own `wake_up` may also resume.
                executor.wake_up(["weights"])
            except Exception:
                # The trainer is waiting for the workers, and stops when they leave.
                self.run_on_workers(command.model_copy(update={"name": "leave"}))
                raise
        arguments = (command.model_dump_json(), self._has_slept)
        reports = executor.collective_rpc(handle_in_worker, args=arguments)
        if command.name == "write":
            self._has_slept = False
        return [WorkerReport(*fields) for fields in reports]


def handle_in_core(core: Any, text: str) -> dict[str, Any] | Future[dict[str, Any]]:
    """Handle a command's JSON. The reply to a pause may be a future, which vLLM's core awaits."""

    def get_machine(instance: str) -> EngineStateMachine:
        if not hasattr(core, "pydist_scheduler"):
            core.pydist_scheduler = VllmScheduler(core, instance)
        machine: EngineStateMachine = core.pydist_scheduler.machine
        return machine

    reply = Future[dict[str, Any]]()
    handle_encoded(text, get_machine, reply.set_result)
    return reply.result() if reply.done() else reply
