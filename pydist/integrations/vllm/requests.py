"""What pydist does to the requests in vLLM's `EngineCore`: it drains, aborts or refuses them.

vLLM's scheduler is in one of three states. UNPAUSED runs everything, PAUSED_NEW runs only the
requests that hold KV blocks, and PAUSED_ALL runs nothing. To *drain* is to stay in PAUSED_NEW until
the requests that have begun have ended. The others merely wait, and owe nothing to the weights.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from pydist.integrations.vllm import compat
from pydist.integrations.vllm.compat import VLLM

_METHODS_WRAPPED_IN_A_DRAIN = ("schedule", "get_num_unfinished_requests")
_QUEUES_WITHOUT_KV = ("waiting", "skipped_waiting", "async_kv_waiting")
"""Each version of vLLM has one or two of these."""


def unfinished(core: Any) -> list[Any]:
    """All of a core's requests that are running or waiting."""
    requests = core.scheduler.requests.values()
    return [request for request in requests if not request.is_finished()]


def has_begun(request: Any) -> bool:
    """Whether the weights have computed anything that the request still has."""
    return bool(request.num_output_tokens or request.num_computed_tokens)


def abort(core: Any, requests: Iterable[Any]) -> None:
    """Cut requests short. Their clients get the tokens so far."""
    ids = [request.request_id for request in requests]
    aborted = core.scheduler.finish_requests(ids, RequestStatus.FINISHED_ABORTED)
    core._send_abort_outputs(aborted)


def refuse(core: Any, requests: list[Any], reason: str) -> None:
    """Answer requests with an error that says to try again."""
    ids = [request.request_id for request in requests]
    core.scheduler.finish_requests(ids, RequestStatus.FINISHED_ABORTED)
    # Before 0.33 an error has no reason, and the server's middleware makes its 500 a 503.
    errors = []
    if not VLLM.is_older_than("0.33"):
        make_error = VLLM.get(compat.REQUEST_ERROR)
        errors.append(make_error(code="engine_paused", message=reason, retryable=True))
    for request in requests:
        core._send_finish_outputs_to_client(
            [request.request_id], request.client_index, FinishReason.ERROR, *errors
        )


def turn_away(core: Any, request: Any, reason: str) -> None:
    """Refuse a request that has just arrived, in place of adding it."""
    refuse(core, [request], reason)
    if request.kv_transfer_params:
        # Another engine holds KV for this request, until the connector sees it end.
        request.abort_immediately = True
        core.add_request(request)


def set_draining(scheduler: Any, *, is_draining: bool) -> None:
    """Have PAUSED_NEW run preempted requests too, or stop that."""
    for name in _METHODS_WRAPPED_IN_A_DRAIN:
        vars(scheduler).pop(name, None)
        if is_draining:
            method = getattr(scheduler, name)
            setattr(scheduler, name, partial(_admitting_preempted, scheduler, method))


def _admitting_preempted(
    scheduler: Any, method: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """Call a method of a draining scheduler so that it also counts and runs preempted requests.

    vLLM drains only the requests that hold KV blocks. One that was preempted has tokens from the
    old weights, and no blocks. So for this call the scheduler is unpaused, with only those waiting.
    """
    queues = [getattr(scheduler, name) for name in _QUEUES_WITHOUT_KV if hasattr(scheduler, name)]
    is_draining = scheduler.pause_state == PauseState.PAUSED_NEW
    if not is_draining or not any(has_begun(request) for queue in queues for request in queue):
        return method(*args, **options)

    set_aside = []
    for queue in queues:
        unstarted = [request for request in queue if not has_begun(request)]
        queue.remove_requests(unstarted)
        set_aside.append((queue, unstarted))
    scheduler._pause_state = PauseState.UNPAUSED
    try:
        return method(*args, **options)
    finally:
        scheduler._pause_state = PauseState.PAUSED_NEW
        for queue, unstarted in set_aside:
            for request in unstarted:
                queue.add_request(request)
