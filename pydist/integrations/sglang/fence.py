"""SGLang's `CacheFence`. It salts a request's `extra_key`, by which the radix cache keeps apart."""

from typing import Any

from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache

from pydist.serving.fence import CacheFence


class SglangFence(CacheFence):
    """The fence of one worker's scheduler. A request's adapter is known by its `lora_id`.

    All requests that hold no KV pass through the scheduler's queue, whether they are new or have
    been retracted. A hierarchical cache's host memory is part of the same tree.
    """

    def __init__(self, scheduler: Any) -> None:
        super().__init__()
        self._scheduler = scheduler

    def put_up(self, adapter: str = "", salt: str | None = None) -> None:
        super().put_up(adapter, salt)
        for request in self._scheduler.waiting_queue:
            self.salt(request)
        # A request that is halfway through an image has it encoded again.
        clear_mm_embedding_cache()

    def salt(self, request: Any) -> None:
        """Give the newest salt to a request that is in the queue, or is about to join it."""
        own_key = vars(request).setdefault("pydist_own_key", request.extra_key)
        request.extra_key = self.salted(own_key, request.lora_id or "")
