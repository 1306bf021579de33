"""What runs in vLLM's `EngineCore`: the state machine, and its control of the scheduler.

vLLM has one pause, and does not know whose it is. So while pydist has paused the engine, the user's
pauses and resumes are only noted, and take effect when it resumes.
"""

import json
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState

from pydist.core.errors import PydistError
from pydist.core.job.messages import PROTOCOL
from pydist.core.serving.machine import Machine
from pydist.core.serving.orders import InFlight, Order, Profile, Version, WorkerReport
from pydist.engines.vllm.backend import obey
from pydist.engines.vllm.receiver import reload_hooks
from pydist.engines.vllm.settings import Settings

_FROZEN = (
    "it has begun requests that cannot end while it is paused or asleep, and they would go on with "
    "the new weights; let them end, or pass in_flight='keep' or 'abort'"
)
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


class VllmScheduler:
    def __init__(self, core: Any, instance: str) -> None:
        (settings := Settings.model_validate(core.vllm_config)).examine()
        reload_hooks()
        assert settings.model is not None
        parallel = core.vllm_config.parallel_config
        is_own_worker = parallel.distributed_executor_backend == "external_launcher"
        profile = Profile(
            instance=instance,
            workers=1 if is_own_worker else parallel.world_size_across_dp,
            dtype=settings.model.dtype,
            replica_key=settings.replica_key,
        )
        self.machine, self._core, self._scheduler = Machine(profile, self), core, core.scheduler
        self._users: _Pause | None = None
        """How its user has left it, while pydist has paused it."""
        self._drain: object = None
        self._has_slept = False
        self._pause, self._resume, self._sleep = (
            core.pause_scheduler,
            core.resume_scheduler,
            core.sleep,
        )
        core.pause_scheduler, core.resume_scheduler = self._user_pauses, self._user_resumes
        core.sleep = self._user_sleeps
        # A core in the trainer's own process runs only when it is called, and rejects nothing.
        self._has_loop = hasattr(core, "reject_new_requests")
        if self._has_loop:
            core.pause_generation = partial(self._user_pauses_generation, core.pause_generation)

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

    def _user_sleeps(
        self, level: int = 1, mode: str = "abort", reset_connector: bool = True
    ) -> Any:
        self._has_slept |= level > 0
        if level > 1:
            self.machine.forget_version()
        return self._sleep(level, mode, reset_connector)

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
        rejects = self._has_loop and core.reject_new_requests
        self._users = users = self._users or _Pause(scheduler.pause_state, rejects)
        if self._has_loop and users.state == PauseState.UNPAUSED and in_flight != "keep":
            core.reject_new_requests = True
        is_frozen = users.state == PauseState.PAUSED_ALL or core.model_executor.is_sleeping
        mode = "keep" if in_flight == "wait" and (is_frozen or not self._has_loop) else in_flight
        self._set_drain(drain := object() if mode == "wait" else None)

        def paused(future: Future[None] | None) -> None:
            if self._users and self._drain is drain:
                self._set_drain(None)
                scheduler.set_pause_state(PauseState.PAUSED_ALL)
            if future and (error := future.exception()):
                then(f"it could not pause: {error}")
            else:
                then(_FROZEN if in_flight == "wait" and self._has_begun_requests() else None)

        # The cache of processed images owes nothing to the weights, and has a twin in the server.
        if future := self._pause(mode, clear_cache=True, reset_mm_cache=False):
            future.add_done_callback(paused)
        else:
            paused(None)

    def resume(self) -> None:
        assert self._users is not None
        self._set_drain(None)
        (state, rejects), self._users = self._users, None
        if state == PauseState.UNPAUSED:
            self._resume()
        else:
            self._scheduler.set_pause_state(state)
        if self._has_loop:
            self._core.reject_new_requests = rejects

    def bar(self) -> None:
        if self._has_loop:
            self._core.reject_new_requests = True
            self._pause("abort", clear_cache=False)

    def label(self, version: Version) -> None:
        if version is not None:
            self._core.set_weight_version(str(version))

    def on_workers(self, order: Order) -> list[WorkerReport]:
        executor = self._core.model_executor
        if order.name != "leave" and "weights" in executor.sleeping_tags:
            executor.wake_up(["weights"])  # The core's own `wake_up` may also resume.
        found = executor.collective_rpc(obey, args=(order.model_dump_json(), self._has_slept))
        self._has_slept &= order.name != "write"
        return [WorkerReport(*report) for report in found]


def take_order(core: Any, text: str) -> list[dict[str, Any]] | Future[list[dict[str, Any]]]:
    """The reply, in the form of `collective_rpc`'s. Any pydist can read who sent it."""
    sender = {"protocol": PROTOCOL, "pydist": version("pydist")}
    if json.loads(text).get("protocol") != PROTOCOL:
        return [sender]
    reply, order = Future[list[dict[str, Any]]](), Order.model_validate_json(text)
    try:
        if not hasattr(core, "pydist_scheduler"):
            # With dp, a server has several cores. All get this order, and so take the same name.
            instance = order.instance if order.name == "status" else secrets.token_hex(8)
            core.pydist_scheduler = VllmScheduler(core, instance)
    except PydistError as error:
        return [sender | {"unfit": str(error)}]
    core.pydist_scheduler.machine.obey(
        order, lambda x: reply.set_result([x.model_dump(mode="json")])
    )
    return reply.result() if reply.done() else reply
