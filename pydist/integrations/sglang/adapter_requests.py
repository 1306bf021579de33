"""The requests for pydist's adapters, in SGLang's `TokenizerManager`.

Each adapter has a gate of its own, behind the engine's. A request asks for an adapter by its
`lora_path`, or by a `model` of "base:adapter". SGLang would serve a bare adapter's name with the
base model, so that is made to ask for the adapter too.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.runtime_context import get_lora

from pydist.core.errors import PydistError
from pydist.integrations.sglang import compat
from pydist.integrations.sglang.adapter_queue import lora_ref_for
from pydist.integrations.sglang.compat import SGLANG
from pydist.integrations.sglang.refusals import refusal_for
from pydist.serving.fence import new_salt
from pydist.serving.unavailable import NO_WHOLE_ADAPTER

T = TypeVar("T")


class Frontend(Protocol):
    """What this needs of the server's `SglangScheduler`."""

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and wait for its result."""

    async def call_workers(self, method: str, **arguments: object) -> list[Any]:
        """Call a method of `SglangBackend` in every worker, and return the results."""

    async def unload(self, adapter: str) -> None:
        """Have the adapter's state machine drop it."""


@dataclass
class _AdapterGate:
    """What the frontend knows of one adapter. Only the event loop changes it."""

    gate: asyncio.Future[bool] | None = None
    """What new requests wait for, and None while it is open. A result of False rejects them."""
    admitted: int = 0
    """How many requests have passed the gate, and not yet ended."""
    label: str | None = None


class SglangAdapterRequests:
    """The `AdapterRequests` of one SGLang server. Make it before the engine's own gate."""

    def __init__(self, manager: Any, frontend: Frontend) -> None:
        self._manager = manager
        self._frontend = frontend
        self._adapters: dict[str, _AdapterGate] = {}
        if not manager.enable_lora:
            return
        SGLANG.require(*compat.ADAPTERS_IN_FRONTEND)
        manager.generate_request = partial(self._gated, manager.generate_request)
        manager.unload_lora_adapter = partial(self._user_unloads, manager.unload_lora_adapter)
        load = manager._load_lora_adapter_locked
        manager._load_lora_adapter_locked = partial(self._user_loads, load)

        resolve = OpenAIServingBase._resolve_lora_path

        def resolve_bare_names(serving: Any, model: str, lora_path: Any) -> Any:
            return model if model in self._adapters else resolve(serving, model, lora_path)

        OpenAIServingBase._resolve_lora_path = resolve_bare_names

    def require_name(self, adapter: str) -> None:
        manager = self._manager
        if not manager.enable_lora:
            raise PydistError(
                "it serves no LoRA; start it with --enable-lora, --lora-target-modules and a "
                "--max-lora-rank of at least the adapter's, or use lora='merge'"
            )
        if adapter == manager.served_model_name:
            raise PydistError(f"its base model is called {adapter}; choose another adapter_name")
        registered = manager.lora_registry.get_all_adapters()
        most = get_lora().max_host_loras
        # With that limit SGLang evicts adapters, and each comes back with its next request.
        evicted = manager.lora_ref_cache if most else {}
        known = registered.get(adapter) or evicted.get(adapter)
        if known and known.lora_id != lora_ref_for(adapter).lora_id:
            raise PydistError(
                f"it serves an adapter called {adapter} that was loaded from a file; choose "
                "another adapter_name, or use lora='merge'"
            )
        pinned = sum(bool(ref.pinned) for ref in registered.values())
        if most is not None and adapter not in registered and pinned >= most:
            raise PydistError("it has no free slot; raise --max-host-loras, or use lora='merge'")

    # What takes the place of the manager's own methods

    async def _gated(self, generate: Any, obj: Any, request: Any = None) -> AsyncIterator[Any]:
        # A batch has a name, or None, for each of its prompts.
        names = obj.lora_path if isinstance(obj.lora_path, list) else [obj.lora_path]
        own = [self._adapters[name] for name in dict.fromkeys(names) if name in self._adapters]
        while gate := next(filter(None, (adapter.gate for adapter in own)), None):
            if not await asyncio.shield(gate):
                raise refusal_for(obj, request, NO_WHOLE_ADAPTER)

        for adapter in own:
            adapter.admitted += 1
        outputs = generate(obj, request)
        try:
            async for output in outputs:
                # The workers label a finished request. A stream's earlier parts have the base's.
                is_part = isinstance(output, dict) and "weight_versions" not in output["meta_info"]
                if own and is_part and len(set(names)) == 1:
                    output["meta_info"]["weight_version"] = own[0].label
                yield output
        finally:
            for adapter in own:
                adapter.admitted -= 1
            await outputs.aclose()

    async def _user_loads(self, load: Any, obj: Any, **options: Any) -> Any:
        if obj.lora_name in self._adapters:
            raise ValueError(f"a trainer keeps {obj.lora_name} up to date; unload it first")
        return await load(obj, **options)

    async def _user_unloads(self, unload: Any, obj: Any, *more: Any) -> Any:
        if obj.lora_name not in self._adapters:
            return await unload(obj, *more)
        # As SGLang does, this lets the running requests end first.
        registry = self._manager.lora_registry
        if obj.lora_name in registry.get_all_adapters():
            await registry.wait_for_unload(await registry.unregister(obj.lora_name))
        await self._frontend.unload(obj.lora_name)
        loaded = {name: ref.lora_path for name, ref in registry.get_all_adapters().items()}
        return LoRAUpdateOutput(success=True, loaded_adapters=loaded)

    # What the adapter's state machine calls, in its own thread

    def _on_loop(self, name: str, change: Callable[[_AdapterGate], None]) -> None:
        async def run_change() -> None:
            change(self._adapters.setdefault(name, _AdapterGate()))

        self._frontend.run(run_change())

    def _call_workers(self, method: str, adapter: str, **arguments: object) -> list[Any]:
        lora_id = lora_ref_for(adapter).lora_id
        return self._frontend.run(self._frontend.call_workers(method, lora_id=lora_id, **arguments))

    def hold(self, adapter: str) -> None:
        def shut(state: _AdapterGate) -> None:
            if state.gate is None or state.gate.done():
                state.gate = asyncio.get_running_loop().create_future()

        self._on_loop(adapter, shut)

    def is_busy(self, adapter: str) -> bool:
        return adapter in self._adapters and self._adapters[adapter].admitted > 0

    def has_begun(self, adapter: str) -> bool:
        return any(self._call_workers("adapter_queue.has_begun", adapter))

    def abort(self, adapter: str) -> None:
        if self.is_busy(adapter):
            self._call_workers("adapter_queue.abort", adapter)

    def renew(self, adapter: str, label: int | str, *, keep_kv_cache: bool) -> None:
        self._adapters[adapter].label = str(label)
        options = {"label": str(label), "salt": new_salt(), "keeps_kv": keep_kv_cache}
        self._call_workers("adapter_queue.renew", adapter, **options)
        registry = self._manager.lora_registry
        if adapter not in registry.get_all_adapters():
            # SGLang must not go back to a file that once had this name.
            self._manager.lora_ref_cache.pop(adapter, None)
            self._frontend.run(registry.register(lora_ref_for(adapter)))

    def admit(self, adapter: str) -> None:
        def open_gate(state: _AdapterGate) -> None:
            if state.gate and not state.gate.done():
                state.gate.set_result(True)
            state.gate = None

        self._on_loop(adapter, open_gate)

    def reject(self, adapter: str) -> None:
        def turn_away(state: _AdapterGate) -> None:
            state.gate = state.gate or asyncio.get_running_loop().create_future()
            if not state.gate.done():
                state.gate.set_result(False)

        self._on_loop(adapter, turn_away)
        if self.is_busy(adapter):
            self._call_workers("adapter_queue.reject", adapter)

    def forget(self, adapter: str) -> None:
        self.reject(adapter)
        del self._adapters[adapter]
        self._call_workers("adapters.forget", adapter)
