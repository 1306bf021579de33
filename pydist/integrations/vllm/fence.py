"""vLLM's `CacheFence`. It salts a request's `cache_salt`, from which its block hashes follow."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydist.serving.fence import CacheFence


class VllmFence(CacheFence):
    """The fence of one `EngineCore`. A request's adapter is known by its `lora_name`.

    A request is salted only as the scheduler looks its prefix up. To hash the prompts of a long
    queue again would make the pause longer.
    """

    def __init__(self, core: Any) -> None:
        super().__init__()
        self._core = core

    def put_up(self, adapter: str = "", salt: str | None = None) -> None:
        if not self._salts:
            self._wrap_lookups()
        super().put_up(adapter, salt)

        # Workers know an image by the id that it came with, so the encoder's cache is emptied
        # instead. A request that is halfway through an image has it encoded again.
        config = self._core.vllm_config
        changes_encoder = not adapter or config.lora_config.enable_tower_connector_lora
        if config.model_config.is_multimodal_model and changes_encoder:
            self._core.reset_encoder_cache()

    def _wrap_lookups(self) -> None:
        """Have a request salted before anything in the scheduler reads its block hashes."""
        scheduler = self._core.scheduler
        cache = scheduler.kv_cache_manager
        lookups = [(cache, "get_computed_blocks")]
        # Newer versions may look first to order the queue, or for a prefix's routed experts.
        if hasattr(cache, "get_num_cached_tokens"):
            lookups.append((cache, "get_num_cached_tokens"))
        if routed_experts := getattr(scheduler, "aux_output_connector", None):
            lookups.append((routed_experts, "max_cache_hit"))
        for owner, name in lookups:
            setattr(owner, name, partial(self._salt_and_look_up, getattr(owner, name)))

    def _salt_and_look_up(
        self, look_up: Callable[..., Any], request: Any, *more: Any, **options: Any
    ) -> Any:
        if not request.num_computed_tokens:
            own_salt = vars(request).setdefault("pydist_own_salt", request.cache_salt)
            adapter = request.lora_request.lora_name if request.lora_request else ""
            salt = self.salted(own_salt, adapter)
            if salt != request.cache_salt:
                request.cache_salt = salt
                request.block_hashes.clear()
                request.update_block_hashes()
        return look_up(request, *more, **options)
