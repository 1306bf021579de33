"""The requests for pydist's adapters, in vLLM's `EngineCore`.

A request is known by the `lora_name` that it carries, whatever id and path it has beside that. A
*held* request is kept here, outside vLLM's scheduler, which goes on with the others.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.v1.engine import EngineCoreOutputs

from pydist.core.errors import PydistError
from pydist.integrations.vllm import compat, requests
from pydist.integrations.vllm.adapter_names import is_pydists, lora_id_of, lora_request_for
from pydist.integrations.vllm.compat import VLLM
from pydist.serving.unavailable import NO_WHOLE_ADAPTER


@dataclass
class _Adapter:
    """What the core knows of one adapter."""

    lora_request: Any
    label: str | None = None
    is_rejecting: bool = True
    held: list[Any] | None = None
    """The requests that wait, or None while they need not."""
    request_ids: set[str] = field(default_factory=set)
    """Its requests, and some that have ended."""


class VllmAdapterRequests:
    """The `AdapterRequests` of one `EngineCore`. It wraps the core's ways in and out for requests.

    Args:
        core: vLLM's core.
        put_up_fence: Keeps later requests from what the adapter of a name has cached.
        unload: Is told the name of an adapter that the engine's user removes.
    """

    def __init__(
        self, core: Any, put_up_fence: Callable[[str], None], unload: Callable[[str], None]
    ) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._put_up_fence = put_up_fence
        self._unload = unload
        self._has_loop = hasattr(core, "input_queue")
        self._adapters: dict[str, _Adapter] = {}
        self._add_request: Callable[..., None] | None = None
        """The core's own method. It is wrapped only once a trainer has asked for an adapter."""

    def require_name(self, adapter: str) -> None:
        if not self._core.vllm_config.lora_config:
            raise PydistError(
                "it serves no LoRA; start it with --enable-lora and a --max-lora-rank of at least "
                "the adapter's, or use lora='merge'"
            )
        VLLM.require(compat.PREEMPT)
        if not VLLM.is_older_than("0.35"):
            VLLM.require(compat.STAMP_OUTPUTS)
        for other in self._adapters.keys() - {adapter}:
            if lora_id_of(other) == lora_id_of(adapter):
                raise PydistError(f"{other} has the same number there; choose another adapter_name")

    def _adapter(self, name: str) -> _Adapter:
        core = self._core
        if self._add_request is None:
            self._add_request = core.add_request
            core.add_request = self._arrive
            core.abort_requests = partial(self._client_aborts, core.abort_requests)
            core.remove_lora = partial(self._user_removes, core.remove_lora)
            if not VLLM.is_older_than("0.35"):
                core._attach_weight_version = partial(self._stamp, core._attach_weight_version)
        if name not in self._adapters:
            self._adapters[name] = _Adapter(lora_request_for(name))
        return self._adapters[name]

    def _unfinished(self, name: str) -> list[Any]:
        """The adapter's requests that are in vLLM's scheduler."""
        adapter = self._adapters.get(name)
        ids = adapter.request_ids if adapter else ()
        found = filter(None, map(self._scheduler.requests.get, ids))
        return [request for request in found if not request.is_finished()]

    # What takes the place of the core's own methods

    def _arrive(self, request: Any, wave: int = 0) -> None:
        assert self._add_request is not None
        lora = request.lora_request
        adapter = self._adapters.get(lora.lora_name) if lora else None
        # One of the kind that only frees another engine's KV never runs.
        if request.abort_immediately or (adapter is None and not (lora and is_pydists(lora))):
            self._add_request(request, wave)
        elif adapter is None or (adapter.is_rejecting and adapter.held is None):
            self._turn_away(request)
        elif adapter.held is not None:
            adapter.held.append(request)
        else:
            request.lora_request = adapter.lora_request
            self._note(adapter, request)
            self._add_request(request, wave)

    def _note(self, adapter: _Adapter, request: Any) -> None:
        live = self._scheduler.requests
        if len(adapter.request_ids) > 2 * len(live):
            adapter.request_ids &= live.keys()
        adapter.request_ids.add(request.request_id)

    def _turn_away(self, request: Any) -> None:
        if not self._has_loop:
            raise PydistError(NO_WHOLE_ADAPTER)
        requests.turn_away(self._core, request, NO_WHOLE_ADAPTER)

    def _client_aborts(self, abort: Callable[[Any], None], request_ids: Iterable[str]) -> None:
        ids = set(request_ids)
        for adapter in self._adapters.values():
            if adapter.held:
                adapter.held = [each for each in adapter.held if each.request_id not in ids]
        abort(request_ids)

    def _user_removes(self, remove: Callable[[int], bool], lora_id: int) -> bool:
        for name, adapter in self._adapters.items():
            if adapter.lora_request.lora_int_id == lora_id:
                self._unload(name)
                return True
        return remove(lora_id)

    def _stamp(self, stamp: Callable[[Any], None], batches: dict[int, Any]) -> None:
        """Give an adapter's outputs its label. vLLM has one label for each batch of outputs."""
        stamp(batches)
        for client, batch in batches.items():
            for adapter in self._adapters.values():
                own = [each for each in batch.outputs if each.request_id in adapter.request_ids]
                if not own:
                    continue
                if len(own) == len(batch.outputs):
                    batch.weight_version = adapter.label
                    break
                if self._has_loop:
                    batch.outputs = [
                        each for each in batch.outputs if each.request_id not in adapter.request_ids
                    ]
                    apart = EngineCoreOutputs(outputs=own, weight_version=adapter.label)
                    self._core.output_queue.put_nowait((client, apart))

    # What the adapter's state machine calls

    def hold(self, adapter: str) -> None:
        state = self._adapter(adapter)
        # A core in the trainer's own process takes no request and no step meanwhile.
        if state.held is not None or not self._has_loop:
            return
        # Requests that have not begun owe nothing to the old weights, and need not be waited for.
        queue = self._scheduler.waiting
        own = (request for request in queue if request.request_id in state.request_ids)
        state.held = [request for request in own if not requests.has_begun(request)]
        queue.remove_requests(state.held)
        for request in state.held:
            del self._scheduler.requests[request.request_id]

    def is_busy(self, adapter: str) -> bool:
        return bool(self._unfinished(adapter))

    def has_begun(self, adapter: str) -> bool:
        return any(request.num_output_tokens for request in self._unfinished(adapter))

    def abort(self, adapter: str) -> None:
        if self._has_loop:
            requests.abort(self._core, filter(requests.has_begun, self._unfinished(adapter)))

    def renew(self, adapter: str, label: int | str, *, keep_kv_cache: bool) -> None:
        state = self._adapter(adapter)
        state.label = str(label)
        self._put_up_fence(adapter)
        if keep_kv_cache:
            return
        # The core is idle, so no step is under way whose output would have to be dropped.
        scheduler = self._scheduler
        own = [request for request in scheduler.running if request.request_id in state.request_ids]
        for request in reversed(own):
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
            if hasattr(scheduler, "prev_step_scheduled_req_ids"):
                # Before 0.35, workers get a request's tokens only if the last step lacked it.
                scheduler.prev_step_scheduled_req_ids.discard(request.request_id)

    def admit(self, adapter: str) -> None:
        self._adapter(adapter).is_rejecting = False
        self._release_held(adapter)

    def reject(self, adapter: str) -> None:
        self._adapter(adapter).is_rejecting = True
        if self._has_loop:
            self.abort(adapter)
            requests.refuse(self._core, self._unfinished(adapter), NO_WHOLE_ADAPTER)
        self._release_held(adapter)

    def _release_held(self, adapter: str) -> None:
        state = self._adapters[adapter]
        held = state.held or []
        state.held = None
        for request in held:
            self._arrive(request)

    def forget(self, adapter: str) -> None:
        # This imports vLLM's LoRA layers, which an engine without LoRA need not load.
        from pydist.integrations.vllm.adapter_slots import forget_in_worker

        self.reject(adapter)
        del self._adapters[adapter]
        self._core.model_executor.collective_rpc(forget_in_worker, args=(adapter,))
