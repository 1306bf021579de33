"""The requests for pydist's adapters, in one SGLang worker's scheduler.

A request is known by the `lora_id` that it carries. SGLang can take the KV of all running requests
or of none, so the other tenants' are computed again when an adapter's must give theirs up.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.utils.weight_versions import WeightVersionEvent

from pydist.serving.fence import CacheFence
from pydist.serving.unavailable import NO_WHOLE_ADAPTER

_TO_THE_END = sys.maxsize
"""As a count of tokens: all that a request will generate."""


def lora_ref_for(name: str, *, is_pinned: bool = True) -> LoRARef:
    """What SGLang calls one of pydist's adapters. Its path is of no file."""
    path = f"pydist:{name}"
    lora_id = LoRARef.deterministic_id(name, path)
    return LoRARef(lora_id=lora_id, lora_name=name, lora_path=path, pinned=is_pinned)


def has_begun(request: Any) -> bool:
    """Whether a request in a scheduler's queue has run, and was put back there."""
    return bool(request.output_ids or request.retracted_stain)


class AdapterQueue:
    """A worker's part of `AdapterRequests`. The frontend calls its public methods by their names.

    Args:
        scheduler: SGLang's scheduler, whose ways to queue a request and to end a step are wrapped.
        fence: The fence of its cache.
        retract: Puts all running requests back in the queue.
    """

    def __init__(self, scheduler: Any, fence: CacheFence, retract: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._fence = fence
        self._retract_all = retract
        self._events: dict[str, WeightVersionEvent] = {}
        """What puts a request's further tokens down to its adapter's label."""
        self._rejecting: set[str] = set()
        """Both are by the adapter's id."""
        scheduler._add_request_to_queue = partial(self._enqueue, scheduler._add_request_to_queue)
        scheduler.process_batch_result = partial(self._read, scheduler.process_batch_result)

    def _enqueue(
        self, enqueue: Callable[..., None], request: Any, *more: Any, **options: Any
    ) -> None:
        if request.lora_id in self._rejecting:
            # This one had passed the frontend's gate before the adapter tore.
            self._scheduler._abort_unavailable(request, message=NO_WHOLE_ADAPTER)
            return
        if request.lora_id in self._events:
            self._stamp(request)
        enqueue(request, *more, **options)

    def _read(
        self, read_result: Callable[..., None], batch: Any, *more: Any, **options: Any
    ) -> None:
        """A step that was in flight at an update has the old label. Later ones get the new."""
        read_result(batch, *more, **options)
        for request in batch.reqs:
            event = self._events.get(request.lora_id)
            if event and request.weight_version_events[-1:] != [event]:
                self._stamp(request)

    def _stamp(self, request: Any) -> None:
        """Have the request's further tokens reported under its adapter's label.

        SGLang lists which version made the tokens up to each of some counts, and takes the base's
        for the rest. A count that is never reached leaves no rest.
        """
        done = len(request.output_ids)
        events = [
            WeightVersionEvent(event.old_version, min(event.num_output_tokens, done))
            for event in request.weight_version_events
            if done
        ]
        events.append(self._events[request.lora_id])
        request.weight_version_events = events

    def _running(self, lora_id: str) -> list[Any]:
        """The adapter's requests that hold KV."""
        scheduler = self._scheduler
        batches = filter(None, [scheduler.running_batch, scheduler.last_batch])
        requests = [request for batch in batches for request in batch.reqs]
        requests += filter(None, [scheduler.chunked_req])
        own = (request for request in dict.fromkeys(requests) if request.lora_id == lora_id)
        return [request for request in own if not request.finished()]

    def _queued(self, lora_id: str) -> list[Any]:
        """The adapter's requests that hold none."""
        scheduler = self._scheduler
        requests = [*scheduler.waiting_queue, *scheduler.grammar_manager.grammar_queue]
        return [request for request in requests if request.lora_id == lora_id]

    def _retract(self, lora_id: str) -> None:
        if self._running(lora_id):
            self._retract_all()

    def has_begun(self, lora_id: str) -> bool:
        return bool(self._running(lora_id)) or any(map(has_begun, self._queued(lora_id)))

    def abort(self, lora_id: str) -> None:
        # A request in a running batch would end only with its next step.
        self._retract(lora_id)
        for request in filter(has_begun, self._queued(lora_id)):
            self._scheduler.request_retirer.abort(request)

    def renew(self, lora_id: str, label: str, salt: str, keeps_kv: bool) -> None:
        self._rejecting.discard(lora_id)
        if not keeps_kv:
            self._retract(lora_id)
        self._fence.put_up(lora_id, salt)
        self._events[lora_id] = WeightVersionEvent(label, _TO_THE_END)
        steps = self._scheduler.inflight_steps
        in_flight = {request for step in steps for request in step.batch.reqs}
        for request in {*self._running(lora_id), *self._queued(lora_id)} - in_flight:
            self._stamp(request)

    def reject(self, lora_id: str) -> None:
        """End the adapter's requests, and refuse all that come until `renew`."""
        self.abort(lora_id)
        self._rejecting.add(lora_id)
        for request in self._queued(lora_id):
            self._scheduler._abort_unavailable(request, message=NO_WHOLE_ADAPTER)
