"""What runs in vLLM's `EngineCore`: the state machine, and its control of vLLM's scheduler.

vLLM has one pause, and does not know whose it is. So while pydist has paused the engine, the user's
pauses and resumes are only noted, and take effect when pydist resumes it.

pydist's pause has two parts. It first *stops* the core, which is then idle in PAUSED_ALL, and puts
new requests in its queue. It then empties the caches, or puts a fence up in them. vLLM's own pause
is asked only to stop: it cannot be called off, and would empty the caches whenever the core is next
idle, which may be in a later pause that is to keep them.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from vllm.v1.core.sched.interface import PauseState

from pydist.integrations.vllm import compat, requests
from pydist.integrations.vllm.adapter_requests import VllmAdapterRequests
from pydist.integrations.vllm.compat import VLLM
from pydist.integrations.vllm.connectors import refuse_lasting_store, why_no_fence
from pydist.integrations.vllm.dispatch import handle_in_worker
from pydist.integrations.vllm.fence import VllmFence
from pydist.integrations.vllm.settings import VllmSettings
from pydist.integrations.vllm.timers import CoreTimers
from pydist.serving.envelope import handle_encoded
from pydist.serving.fence import keep_kv_refusal
from pydist.serving.protocol.commands import Activity, Command, Lockstep, Profile, WorkerReport
from pydist.serving.protocol.scheduler import REQUESTS_CANNOT_END, Pause
from pydist.serving.protocol.tenants import Tenants
from pydist.serving.unavailable import TORN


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
        cannot_keep_kv=keep_kv_refusal(why_no_fence(vllm_config)),
    )


class VllmScheduler:
    """The `Scheduler` of one `EngineCore`. It wraps the core's own pause, resume and sleep."""

    def __init__(self, core: Any, instance: str) -> None:
        profile = _profile_of(core.vllm_config, instance)
        refuse_lasting_store(core.scheduler.get_kv_connector())
        # A core in the trainer's own process runs only when it is called, and rejects nothing.
        self._has_loop = hasattr(core, "input_queue")
        VLLM.require(*compat.CORE, *compat.FENCE)
        if profile.lockstep:
            VLLM.require(*compat.CORE_IN_LOCKSTEP)
        if not VLLM.is_older_than("0.33"):
            VLLM.require(*compat.CORE_THAT_REJECTS)
        if not VLLM.is_older_than("0.35"):
            VLLM.require(compat.SET_WEIGHT_VERSION, compat.LEND_KV_CACHE)

        adapter_requests = VllmAdapterRequests(core, self.put_up_fence, self._unload)
        self.tenants = Tenants(profile, self, adapter_requests)
        self.machine = self.tenants.base
        self._fence = VllmFence(core)
        self.is_rejecting = False
        self._core = core
        self._timers = CoreTimers(core) if self._has_loop else None
        self._scheduler = core.scheduler
        self._user_state: Any = None
        """The `PauseState` that `resume` goes back to: as pydist found the engine, or as its user
        has set it since. It is None unless pydist has paused the engine."""
        self._attempt: object = None
        """A token for the stop that is under way, by which a superseded one knows itself."""
        self._is_draining = False
        self._pausing: Future[None] | None = None
        """vLLM's own pause, which ends when the core is idle."""
        self._is_resuming = False
        """Whether `resume` is waiting for the cores in lockstep to come to rest."""
        self._has_slept = False

        self._core_pause = core.pause_scheduler
        self._core_resume = core.resume_scheduler
        self._core_sleep = core.sleep
        core.pause_scheduler = self._user_pauses
        core.resume_scheduler = self._user_resumes
        core.sleep = self._user_sleeps
        if self._has_loop:
            core._reject_add_in_shutdown = partial(self._turns_away, core._reject_add_in_shutdown)

        # An engine may have started on a published version, by `--load-format pydist`.
        if start := getattr(core, "pydist_start", None):
            self.machine.note_version(*start)

    # What takes the place of the core's own methods

    def _turns_away(self, core_turns_away: Callable[[Any], bool], request: Any) -> bool:
        """Whether a new request has been answered with an error, and is not to be added."""
        if not self.is_rejecting or request.abort_immediately:
            return core_turns_away(request)
        requests.turn_away(self._core, request, TORN)
        return True

    def _user_pauses(self, mode: str = "abort", *args: Any, **options: Any) -> Any:
        if self._user_state is None:
            return self._core_pause(mode, *args, **options)
        self._user_state = PauseState.PAUSED_ALL if mode == "keep" else PauseState.PAUSED_NEW
        # To wait would run requests, which is safe only while pydist is draining too.
        if mode == "wait" and not self._is_draining:
            mode = "keep"
        pausing = self._core_pause(mode, *args, **options)
        # Cores in lockstep agree to this pause too, and cannot resume before they have.
        self._pausing = self._pausing if self._attempt else pausing
        return pausing

    def _user_resumes(self) -> None:
        if self._user_state is None:
            self._core_resume()
            return
        self._user_state = PauseState.UNPAUSED
        if hasattr(self._core, "reject_new_requests"):
            # The user's own pause has turned requests away. They now wait for the update instead.
            self._core.reject_new_requests = False

    def _user_sleeps(self, level: int = 1, mode: str = "abort", *args: Any, **options: Any) -> Any:
        # Level 1 moves the weights to the host, and level 2 discards them.
        if level > 0:
            self._has_slept = True
        if level > 1:
            self.machine.forget_version()
        return self._core_sleep(level, mode, *args, **options)

    def _unload(self, adapter: str) -> None:
        self.tenants.unload(adapter)

    # What the state machine calls

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        if self._timers is None:
            # A core in the trainer's own process pauses at once, and cannot outlive the trainer.
            return lambda: None
        return self._timers.call_later(seconds, callback)

    def activity(self) -> Activity:
        executor = self._core.model_executor
        user_state = self._scheduler.pause_state if self._user_state is None else self._user_state
        return Activity(
            is_busy=bool(self._scheduler.requests),
            is_paused_by_user=user_state != PauseState.UNPAUSED,
            is_asleep=executor.is_sleeping,
            are_weights_asleep="weights" in executor.sleeping_tags,
        )

    def pause(self, pause: Pause, on_paused: Callable[[str | None], None]) -> None:
        # This update may heal a torn engine, so requests wait for it.
        self.is_rejecting = False
        if pause.in_flight == "abort" and self._has_loop:
            begun = filter(requests.has_begun, requests.unfinished(self._core))
            requests.abort(self._core, begun)

        def on_stopped(refusal: str | None) -> None:
            on_paused(refusal or self._leave_old_weights(pause))

        self._stop(on_stopped, drains=pause.in_flight == "wait")

    def freeze(self, on_frozen: Callable[[str | None], None]) -> None:
        """Stop the core until `resume`, and leave all its requests and caches as they are."""
        self._stop(on_frozen, drains=False)

    def put_up_fence(self, adapter: str) -> None:
        """While the core is frozen, put a `CacheFence` up for the adapter with this name."""
        self._fence.put_up(adapter)

    def _stop(self, on_stopped: Callable[[str | None], None], *, drains: bool) -> None:
        """Stop the core. `on_stopped` gets None once it is idle, or else why it has not stopped."""
        if self._user_state is None:
            self._user_state = self._scheduler.pause_state
        self._is_resuming = False
        attempt = object()
        self._attempt = attempt

        # Where nothing runs, a drain would never end.
        is_asleep = self._core.model_executor.is_sleeping
        can_run = self._has_loop and self._user_state != PauseState.PAUSED_ALL and not is_asleep
        drains = drains and can_run
        self._set_draining(is_draining=drains)

        def finish(future: Future[None] | None) -> None:
            if self._attempt is not attempt:
                on_stopped("its pause was called off")
                return
            self._attempt = None
            self._set_draining(is_draining=False)
            self._scheduler.set_pause_state(PauseState.PAUSED_ALL)
            error = future.exception() if future else None
            on_stopped(f"it could not pause: {error}" if error else None)

        if self._pausing and not self._pausing.done():
            # Cores in lockstep must all begin a pause, and a drain's timer is each core's own.
            state = PauseState.PAUSED_NEW if drains else PauseState.PAUSED_ALL
            self._scheduler.set_pause_state(state)
        else:
            self._pausing = self._core_pause("wait" if drains else "keep", clear_cache=False)
        if self._pausing:
            self._pausing.add_done_callback(finish)
        else:
            finish(None)

    def _set_draining(self, *, is_draining: bool) -> None:
        self._is_draining = is_draining
        requests.set_draining(self._scheduler, is_draining=is_draining)

    def _leave_old_weights(self, pause: Pause) -> str | None:
        """In a core that has stopped, deal with what the weights have cached, or say why not."""
        core = self._core
        has_answers_begun = any(request.num_output_tokens for request in requests.unfinished(core))
        if pause.in_flight == "wait" and has_answers_begun:
            return REQUESTS_CANNOT_END
        try:
            if pause.keep_kv_cache:
                self._fence.put_up()
            elif core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
                # The cache of processed images stays, since it owes nothing to the weights.
                core.reset_encoder_cache()
            else:
                return "its prefix cache could not be emptied"
            if not VLLM.is_older_than("0.35"):
                # A reload may borrow the memory of a KV cache that holds nothing.
                core._set_kv_cache_reclaimable(not pause.keep_kv_cache)
        except Exception as error:
            return f"it could not empty its caches: {error}"
        return None

    def resume(self) -> None:
        assert self._user_state is not None
        self._attempt = None
        self._set_draining(is_draining=False)
        self.is_rejecting = False

        # Only cores in lockstep have these attributes. They first agree to pause, and once they
        # have, they can resume only when they are idle.
        core = self._core
        is_still_agreeing = getattr(core, "pending_pause", False)
        has_agreed = getattr(core, "ignore_start_dp_wave", False)
        if self._user_state != PauseState.UNPAUSED:
            self._scheduler.set_pause_state(self._user_state)
        elif has_agreed and self._pausing and not self._pausing.done():
            self._resume_when_idle(self._pausing)
            return
        elif is_still_agreeing and not has_agreed:
            core.pending_pause = False
            self._pausing = None
            self._scheduler.set_pause_state(PauseState.UNPAUSED)
        else:
            self._core_resume()
        self._user_state = None
        self._is_resuming = False

    def _resume_when_idle(self, pausing: Future[None]) -> None:
        """Freeze a drain of cores in lockstep, so that they are idle at once, and then resume."""
        self._is_resuming = True
        self._scheduler.set_pause_state(PauseState.PAUSED_ALL)

        def resume_unless_paused_again() -> None:
            if self._is_resuming:
                self.resume()

        # After the future's callbacks the core sleeps until its next input, so this must be one.
        pausing.add_done_callback(lambda _: self.call_later(0, resume_unless_paused_again))

    def reject_requests(self) -> None:
        self.is_rejecting = True
        if self._has_loop:
            core = self._core
            requests.abort(core, filter(requests.has_begun, requests.unfinished(core)))
            requests.refuse(core, requests.unfinished(core), TORN)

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
        # No sleep loses an adapter, and the base's next write must still learn of one.
        arguments = (command.model_dump_json(), self._has_slept and not command.adapter)
        reports = executor.collective_rpc(handle_in_worker, args=arguments)
        if command.name == "write" and not command.adapter:
            self._has_slept = False
        return [WorkerReport(*fields) for fields in reports]


def handle_in_core(core: Any, text: str) -> dict[str, Any] | Future[dict[str, Any]]:
    """Handle a command's JSON. The reply to a pause may be a future, which vLLM's core awaits."""

    def get_tenants(instance: str) -> Tenants:
        if not hasattr(core, "pydist_scheduler"):
            core.pydist_scheduler = VllmScheduler(core, instance)
        tenants: Tenants = core.pydist_scheduler.tenants
        return tenants

    reply = Future[dict[str, Any]]()
    handle_encoded(text, get_tenants, reply.set_result)
    return reply.result() if reply.done() else reply
