"""What runs in SGLang's `TokenizerManager`: the state machine, and a gate for requests.

SGLang has no pause that waits. Every request holds a lock here until it has ended. So pydist shuts
a *gate* of its own in front of that lock, waits until the lock is free, and pauses the workers.

The state machine has a thread of its own, since it blocks while the workers write. The coroutines
here run on SGLang's event loop, and the machine's thread waits for them with `run`.
"""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from sglang.srt.configs.model_config import is_unlimited_ocr_v2
from sglang.srt.entrypoints.http_server import app
from sglang.srt.managers.io_struct import (
    PluginWeightUpdateReqInput,
    PluginWeightUpdateReqOutput,
    UpdateWeightVersionReqInput,
)
from sglang.srt.runtime_context import get_parallel

from pydist.core.dtypes import dtype_name
from pydist.integrations.sglang.adapter_requests import SglangAdapterRequests
from pydist.integrations.sglang.compat import FRONTEND, SGLANG, WEIGHT_REPLACERS
from pydist.integrations.sglang.refusals import refusal_for
from pydist.integrations.sglang.settings import HANDLER, SglangSettings
from pydist.serving.envelope import handle_encoded
from pydist.serving.fence import keep_kv_refusal, new_salt
from pydist.serving.protocol.commands import Activity, Command, InFlight, Profile, WorkerReport
from pydist.serving.protocol.scheduler import REQUESTS_CANNOT_END, Pause
from pydist.serving.protocol.tenants import Tenants
from pydist.serving.unavailable import TORN, UnavailableMiddleware

T = TypeVar("T")

_POLL_SECONDS = 0.005
_MACHINE_THREAD = ThreadPoolExecutor(1, "pydist")


class SglangScheduler:
    """The `Scheduler` of one SGLang server. It wraps the manager's ways to requests and weights."""

    def __init__(self, manager: Any, loop: asyncio.AbstractEventLoop, instance: str) -> None:
        SGLANG.require(*FRONTEND)
        arguments = manager.server_args.resolved_dict()
        # The quantisation may come from the checkpoint, and not from an argument.
        quantization = {"quantization": manager.model_config.quantization}
        settings = SglangSettings.model_validate(arguments | quantization)
        settings.examine()
        parallel = get_parallel()
        why_no_fence = settings.why_no_fence
        if is_unlimited_ocr_v2(manager.model_config.hf_config):
            why_no_fence = "its model shares KV between the requests for one document"
        profile = Profile(
            instance=instance,
            workers=parallel.tp_size * parallel.dp_size,
            dtype=dtype_name(manager.model_config.dtype),
            replica_key=settings.replica_key,
            cannot_keep_kv=keep_kv_refusal(why_no_fence),
        )

        self.tenants = Tenants(profile, self, SglangAdapterRequests(manager, self))
        self.machine = self.tenants.base
        self._manager = manager
        self._loop = loop
        self._sleep_keeps_weights = arguments.get("enable_weights_cpu_backup", False)
        self._gate: asyncio.Future[bool] | None = None
        """What new requests wait for, and None while it is open. A result of False rejects them."""
        self._drain: object = None
        """A token for the pause that is going on, by which a superseded one knows itself."""
        self._can_fence = why_no_fence is None
        self._has_slept = False
        self._may_be_asleep = True
        """Whether the workers must be asked what is asleep. They answer only between steps."""

        manager.generate_request = partial(self._gated, manager.generate_request)
        release = manager.release_memory_occupation
        manager.release_memory_occupation = partial(self._user_releases, release)
        for name in WEIGHT_REPLACERS:
            setattr(manager, name, partial(self._user_replaces, getattr(manager, name)))
        # The app is running, so it is too late for `add_middleware`.
        app.middleware_stack = UnavailableMiddleware(app.middleware_stack, self._is_rejecting)

    # What takes the place of the manager's own methods

    async def _gated(self, generate: Any, obj: Any, request: Any = None) -> AsyncIterator[Any]:
        while gate := self._gate:
            if not await asyncio.shield(gate):
                raise refusal_for(obj, request, TORN)
        outputs = generate(obj, request)
        try:
            async for output in outputs:
                yield output
        finally:
            await outputs.aclose()

    async def _user_releases(self, release: Any, request: Any, *more: Any) -> Any:
        # A sleep with no tags releases everything.
        if not request.tags or "weights" in request.tags:
            self._has_slept = True
            if not self._sleep_keeps_weights:
                _MACHINE_THREAD.submit(self.machine.forget_version)
            await self.call_workers("invalidate")
        try:
            return await release(request, *more)
        finally:
            self._may_be_asleep = True

    async def _user_replaces(self, replace: Any, *arguments: Any, **options: Any) -> Any:
        _MACHINE_THREAD.submit(self.machine.forget_version)
        await self.call_workers("invalidate")
        return await replace(*arguments, **options)

    # On the event loop

    async def call_workers(self, method: str, **arguments: object) -> list[Any]:
        """Call a method of `SglangBackend` in every worker, and return the results."""
        self._manager.auto_create_handle_loop()
        request = PluginWeightUpdateReqInput(handler=HANDLER, payload={"call": method, **arguments})
        replies = await self._manager.plugin_weight_update_communicator(request)
        # There is a reply for each dp rank, with the results of all its workers.
        results = []
        for reply in replies:
            if not reply.success:
                raise RuntimeError(reply.message)
            results += json.loads(reply.message)
        return results

    async def unload(self, adapter: str) -> None:
        """Have an adapter's state machine drop it."""
        await asyncio.wrap_future(_MACHINE_THREAD.submit(self.tenants.unload, adapter))

    async def _is_rejecting(self, *, has_failed: bool) -> bool:
        """The `RejectionCheck` of this server."""
        return self._gate is not None and self._gate.done()

    async def _sleeping_tags(self) -> set[str]:
        """The names of the memories that the user has released."""
        if not self._may_be_asleep:
            return set()
        # A release that ends during the call sets this again.
        self._may_be_asleep = False
        tags = set[str]().union(*await self.call_workers("sleeping_tags"))
        self._may_be_asleep |= bool(tags)
        return tags

    async def _shut_gate(self, in_flight: InFlight) -> None:
        # This update may heal a torn engine, so requests wait for it there too.
        if not self._gate or self._gate.done():
            self._gate = self._loop.create_future()
        elif in_flight == "wait":
            # An earlier pause may have stopped the requests that this one is to wait for.
            await self.call_workers("resume")

    def _answer_gate(self, *, admits: bool) -> None:
        """Let the requests at the gate in, or else reject them and all that come later."""
        if self._gate and not self._gate.done():
            self._gate.set_result(admits)
        if admits:
            self._gate = None

    async def _is_draining(self) -> bool:
        """Whether requests are running that will end by themselves."""
        manager = self._manager
        if manager.is_pause:
            # The user has paused. A pause that aborts holds this until all requests have ended.
            async with manager.is_pause_cond:
                return False
        if not await manager.model_update_lock.is_locked():
            return False
        return "kv_cache" not in await self._sleeping_tags()

    async def _pause_workers(self, pause: Pause) -> str | None:
        """Stop the workers' schedulers. Returns why the engine is not fit to be written."""
        if pause.keep_kv_cache:
            await self.call_workers("pause_keeping_kv", salt=new_salt())
            return None
        waits = pause.in_flight == "wait"
        has_requests = waits and await self._manager.model_update_lock.is_locked()
        salt = new_salt() if self._can_fence else None
        results = await self.call_workers("pause", aborts=pause.in_flight == "abort", salt=salt)
        if not all(is_out_of_reach for is_out_of_reach, _ in results):
            return "its cache could not be emptied; see its log"
        if has_requests and any(has_begun for _, has_begun in results):
            return REQUESTS_CANNOT_END
        return None

    # What the state machine calls, in its own thread

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        timer = threading.Timer(seconds, _MACHINE_THREAD.submit, [callback])
        timer.daemon = True
        timer.start()
        return timer.cancel

    def activity(self) -> Activity:
        asleep = self.run(self._sleeping_tags())
        return Activity(
            is_busy=self.run(self._manager.model_update_lock.is_locked()),
            is_paused_by_user=self._manager.is_pause,
            is_asleep=bool(asleep),
            are_weights_asleep="weights" in asleep,
        )

    def pause(self, pause: Pause, on_paused: Callable[[str | None], None]) -> None:
        in_flight = pause.in_flight
        drain = object()
        self._drain = drain

        def poll(*, is_first: bool = False) -> None:
            try:
                if is_first:
                    self.run(self._shut_gate(in_flight))
                if self._drain is not drain:
                    refusal = None  # The machine knows that this pause has been superseded.
                elif in_flight == "wait" and self.run(self._is_draining()):
                    # The thread is left free meanwhile, so that a release can get through.
                    later = partial(
                        self._loop.call_later, _POLL_SECONDS, _MACHINE_THREAD.submit, poll
                    )
                    self._loop.call_soon_threadsafe(later)
                    return
                else:
                    refusal = self.run(self._pause_workers(pause))
            except Exception as error:
                refusal = f"it could not pause: {error}"
            on_paused(refusal)

        poll(is_first=True)

    def freeze(self, on_frozen: Callable[[str | None], None]) -> None:
        """Stop the workers until `resume`, and leave all their requests and caches as they are."""
        refusal = None
        try:
            self.run(self.call_workers("freeze"))
        except Exception as error:
            refusal = f"it could not pause: {error}"
        on_frozen(refusal)

    def resume(self) -> None:
        async def resume_and_admit() -> None:
            await self.call_workers("resume")
            self._answer_gate(admits=True)

        self._drain = None
        self.run(resume_and_admit())

    def reject_requests(self) -> None:
        async def reject_everywhere() -> None:
            self._answer_gate(admits=False)
            await self.call_workers("reject_requests")

        self._drain = None
        self.run(reject_everywhere())

    def set_label(self, version: int | str) -> None:
        request = UpdateWeightVersionReqInput(new_version=str(version))
        self.run(self._manager.update_weight_version(request))

    def run_on_workers(self, command: Command) -> list[WorkerReport]:
        # No sleep loses an adapter, and the base's next write must still learn of one.
        has_slept = self._has_slept and not command.adapter
        if command.name == "write" and not command.adapter:
            self._has_slept = False
        text = command.model_dump_json()
        reports = self.run(self.call_workers("handle", text=text, has_slept=has_slept))
        return [WorkerReport(*fields) for fields in reports]


async def handle_in_frontend(manager: Any, payload: dict[str, Any]) -> Any:
    """Handle the command that has come to /plugin_weight_update, and return the route's reply."""
    loop = asyncio.get_running_loop()
    reply = Future[dict[str, Any]]()
    # A running future cannot be cancelled, so a trainer that hangs up does not undo its command.
    reply.set_running_or_notify_cancel()

    def get_tenants(instance: str) -> Tenants:
        if not hasattr(manager, "pydist_scheduler"):
            manager.pydist_scheduler = SglangScheduler(manager, loop, instance)
        tenants: Tenants = manager.pydist_scheduler.tenants
        return tenants

    await loop.run_in_executor(
        _MACHINE_THREAD, handle_encoded, payload["order"], get_tenants, reply.set_result
    )
    status = await asyncio.wrap_future(reply)
    adapters = sorted(manager.lora_registry.get_all_adapters())
    text = json.dumps(status | {"adapters": adapters})
    return PluginWeightUpdateReqOutput(success=True, message=text)
