"""The two changes to vLLM that a draft needs before any trainer has connected.

`plugin.py` makes them in every process, so this file imports little until an engine is for pydist.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from pydist.serving.dummy_starts import DUMMY_FORMATS, has_weights_apart

_BACKEND = "pydist"


def _drafts_for_pydist(config: Any) -> bool:
    """Whether a `VllmConfig` is that of an engine that has a draft model and pydist's backend."""
    transfer = config.weight_transfer_config
    speculative = config.speculative_config
    has_draft = speculative is not None and speculative.draft_model_config is not None
    return has_draft and transfer is not None and transfer.backend == _BACKEND


def loading_real_drafts(create_engine_config: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `EngineArgs.create_engine_config`: dummy weights are for the target alone."""

    @wraps(create_engine_config)
    def create(*arguments: Any, **options: Any) -> Any:
        config = create_engine_config(*arguments, **options)
        if _drafts_for_pydist(config) and config.load_config.load_format in DUMMY_FORMATS:
            speculative = config.speculative_config
            path = speculative.draft_model_config.model
            is_apart = has_weights_apart(path, config.model_config.model)
            if is_apart and speculative.draft_load_config is None:
                load_config = config.load_config
                speculative.draft_load_config = type(load_config)(
                    download_dir=load_config.download_dir
                )
        return config

    return create


def noting_drafts(sleep: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `EngineCore.sleep`, so that each worker first notes what its draft may lose."""

    @wraps(sleep)
    def note_and_sleep(core: Any, *arguments: Any, **options: Any) -> Any:
        if _drafts_for_pydist(core.vllm_config):
            from pydist.integrations.vllm.drafts import before_sleep

            core.model_executor.collective_rpc(before_sleep)
        return sleep(core, *arguments, **options)

    return note_and_sleep
