"""What runs in SGLang's `TokenizerManager`: the state machine, and a gate for requests.

SGLang has no pause that waits. Every request holds a lock here until it has ended, so pydist
shuts a gate of its own in front of that lock, and waits until the lock is free. The machine has a
thread, since it blocks while the workers write.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException
from sglang.srt.managers.io_struct import (
    PluginWeightUpdateReqInput,
    PluginWeightUpdateReqOutput,
    UpdateWeightVersionReqInput,
)
from sglang.srt.runtime_context import get_parallel

from pydist.core.dtypes import dtype_name
from pydist.integrations.sglang.settings import HANDLER, Settings
from pydist.serving.envelope import answer
from pydist.serving.protocol.machine import FROZEN, EngineStateMachine
from pydist.serving.protocol.commands import Command, InFlight, Profile, WorkerReport

T = TypeVar("T")

_POLL_SECONDS = 0.005
_REPLACING = ("begin_weight_update", "update_weights_from_disk", "update_weights_from_ipc")
_THREAD = ThreadPoolExecutor(1, "pydist")


class SglangScheduler:
    def __init__(self, manager: Any, loop: asyncio.AbstractEventLoop, instance: str) -> None:
        arguments, parallel = manager.server_args.resolved_dict(), get_parallel()
        chosen = {"quantization": manager.model_config.quantization}
        (settings := Settings.model_validate(arguments | chosen)).examine()
        profile = Profile(
            instance=instance,
            workers=parallel.tp_size * parallel.dp_size,
            dtype=dtype_name(manager.model_config.dtype),
            replica_key=settings.replica_key,
        )
        self.machine, self._manager, self._loop = EngineStateMachine(profile, self), manager, loop
        self._keeps_weights = arguments.get("enable_weights_cpu_backup", False)
        self._gate: asyncio.Future[bool] | None = None
        """New requests wait for it. It tells them whether they may go on."""
        self._drain: object = None
        self._has_slept = False
        manager.generate_request = partial(self._gated, manager.generate_request)
        manager.release_memory_occupation = partial(
            self._user_releases, manager.release_memory_occupation
        )
        for name in _REPLACING:
            setattr(manager, name, partial(self._user_replaces, getattr(manager, name)))

    async def _gated(self, generate: Any, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        while gate := self._gate:
            if not await asyncio.shield(gate):
                raise HTTPException(503, "an update of its weights has failed midway")
        outputs = generate(*arguments, **options)
        try:
            async for output in outputs:
                yield output
        finally:
            await outputs.aclose()

    async def _user_releases(self, release: Any, request: Any, *more: Any) -> Any:
        if not request.tags or "weights" in request.tags:
            self._has_slept = True
            if not self._keeps_weights:
                _THREAD.submit(self.machine.forget_version)
            await self._ask("invalidate")
        return await release(request, *more)

    async def _user_replaces(self, replace: Any, *arguments: Any, **options: Any) -> Any:
        _THREAD.submit(self.machine.forget_version)
        await self._ask("invalidate")
        return await replace(*arguments, **options)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _ask(self, call: str, **arguments: object) -> list[Any]:
        """What that method of `Backend` returns in each worker."""
        self._manager.auto_create_handle_loop()
        request = PluginWeightUpdateReqInput(handler=HANDLER, payload={"call": call, **arguments})
        replies = await self._manager.plugin_weight_update_communicator(request)
        for reply in (reply for reply in replies if not reply.success):
            raise RuntimeError(reply.message)
        return [result for reply in replies for result in json.loads(reply.message)]

    def _open_gate(self, *, admits: bool) -> None:
        if self._gate and not self._gate.done():
            self._gate.set_result(admits)
        self._gate = None if admits else self._gate

    async def _shut_gate(self, in_flight: InFlight) -> None:
        if not self._gate:
            self._gate = self._loop.create_future()
        elif in_flight == "wait":  # An earlier pause may have stopped its requests.
            await self._ask("go_on")

    async def _is_draining(self) -> bool:
        manager = self._manager
        if manager.is_pause:  # A pause that aborts holds this until all requests have ended.
            async with manager.is_pause_cond:
                return False
        is_locked: bool = await manager.model_update_lock.is_locked()
        return is_locked and not any(await self._ask("is_asleep") if self._has_slept else ())

    async def _hold(self, in_flight: InFlight) -> str | None:
        is_awaited = in_flight == "wait" and await self._manager.model_update_lock.is_locked()
        results = await self._ask("hold")
        if in_flight == "abort":
            self._manager.abort_request(abort_all=True)
        if not all(is_flushed for is_flushed, _ in results):
            return "its cache could not be emptied; see its log"
        return FROZEN if is_awaited and any(has_begun for _, has_begun in results) else None

    def pause(self, in_flight: InFlight, then: Callable[[str | None], None]) -> None:
        self._drain = drain = object()

        def go_on(*, is_first: bool = False) -> None:
            try:
                if is_first:
                    self._run(self._shut_gate(in_flight))
                if self._drain is not drain:
                    refusal = None
                elif in_flight == "wait" and self._run(self._is_draining()):
                    later = partial(self._loop.call_later, _POLL_SECONDS, _THREAD.submit, go_on)
                    self._loop.call_soon_threadsafe(later)
                    return
                else:
                    refusal = self._run(self._hold(in_flight))
            except Exception as error:
                refusal = f"it could not pause: {error}"
            then(refusal)

        go_on(is_first=True)

    def resume(self) -> None:
        async def resume() -> None:
            await self._ask("go_on")
            self._open_gate(admits=True)

        self._drain = None
        self._run(resume())

    def bar(self) -> None:
        async def bar() -> None:
            self._open_gate(admits=False)
            self._manager.abort_request(abort_all=True)

        self._run(bar())

    def label(self, version: int | str) -> None:
        request = UpdateWeightVersionReqInput(new_version=str(version))
        self._run(self._manager.update_weight_version(request))

    def on_workers(self, order: Command) -> list[WorkerReport]:
        text, has_slept = order.model_dump_json(), self._has_slept
        self._has_slept &= order.name != "write"
        found = self._run(self._ask("handle", text=text, has_slept=has_slept))
        return [WorkerReport(*report) for report in found]


async def take_order(manager: Any, payload: dict[str, Any]) -> Any:
    loop, reply = asyncio.get_running_loop(), Future[dict[str, Any]]()
    reply.set_running_or_notify_cancel()  # A trainer that goes away does not call its order back.

    def machine_of(instance: str) -> EngineStateMachine:
        if not hasattr(manager, "pydist_scheduler"):
            manager.pydist_scheduler = SglangScheduler(manager, loop, instance)
        machine: EngineStateMachine = manager.pydist_scheduler.machine
        return machine

    await loop.run_in_executor(_THREAD, answer, payload["order"], machine_of, reply.set_result)
    status = await asyncio.wrap_future(reply)
    adapters = sorted(manager.lora_registry.get_all_adapters())
    text = json.dumps(status | {"adapters": adapters})
    return PluginWeightUpdateReqOutput(success=True, message=text)
