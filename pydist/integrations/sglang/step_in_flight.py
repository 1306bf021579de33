"""Has SGLang put a step's tokens down to the weights that made them.

SGLang's scheduler launches a step before it reads the result of the step before. So a pause that
keeps the KV leaves one step *in flight*: the old weights have run it, and its tokens join their
requests only after the pause. SGLang would label those tokens with the new version.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_serving
from sglang.srt.utils.weight_versions import WeightVersionEvent, truncate_weight_version_events


class StepInFlight:
    """The step that one worker's scheduler has launched, and whose result it has not read."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._labelled_requests: list[Any] = []
        scheduler.process_batch_result = partial(self._read, scheduler.process_batch_result)

    def keep_label(self) -> None:
        """As the scheduler stops, give the tokens that are still to come the present version."""
        if self._labelled_requests:
            return
        steps = self._scheduler.inflight_steps
        self._labelled_requests = [request for step in steps for request in step.batch.reqs]
        # An event says how many tokens a version has made. Only the step's result will tell that.
        event = WeightVersionEvent(get_serving().weight_version, num_output_tokens=sys.maxsize)
        for request in self._labelled_requests:
            request.weight_version_events.append(event)

    def _read(self, read_result: Callable[..., None], *arguments: Any, **options: Any) -> None:
        read_result(*arguments, **options)
        while self._labelled_requests:
            request = self._labelled_requests.pop()
            request.weight_version_events = truncate_weight_version_events(
                request.weight_version_events, len(request.output_ids)
            )
