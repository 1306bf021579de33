"""`--load-format pydist`: a vLLM that starts on a published version.

vLLM builds its model on dummy weights. Before the core takes its first request, it has its workers
load the version in place, as an update would, and labels its outputs with that version. If that
fails, the engine does not start. So it never serves the dummy weights, nor those of its own files.

`plugin.py` registers the format in every process, so this file imports little until it is chosen.
"""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.config import WeightTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    get_model_loader,
    register_model_loader,
)
from vllm.v1.engine.core import EngineCore

_FORMAT = "pydist"
_BACKEND = "pydist"


class PlaceholderLoader(BaseModelLoader):  # type: ignore[misc]
    """Gives a new model weights that stand in until the published version is loaded."""

    def _loader_for(self, model_config: Any) -> Any:
        # A quantised checkpoint has tensors that no trainer publishes, such as static scales.
        configs = (model_config.hf_config, model_config.hf_text_config)
        is_quantized = any(getattr(config, "quantization_config", None) for config in configs)
        load_config = copy.copy(self.load_config)
        load_config.load_format = "auto" if is_quantized else "dummy"
        load_config.model_loader_extra_config = {}
        return get_model_loader(load_config)

    def download_model(self, model_config: Any) -> None:
        self._loader_for(model_config).download_model(model_config)

    def load_weights(self, model: Any, model_config: Any) -> None:
        self._loader_for(model_config).load_weights(model, model_config)


def _choosing_version(create_engine_config: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `EngineArgs.create_engine_config`, which runs once for all of a server's cores."""

    @wraps(create_engine_config)
    def create(arguments: Any, *more: Any, **options: Any) -> Any:
        if str(arguments.load_format).lower() == _FORMAT:
            from pydist.integrations.vllm.starting import resolved_options

            arguments = copy.copy(arguments)
            arguments.model_loader_extra_config = resolved_options(
                arguments.model_loader_extra_config
            )
            if arguments.weight_transfer_config is None:
                arguments.weight_transfer_config = WeightTransferConfig(backend=_BACKEND)
        return create_engine_config(arguments, *more, **options)

    return create


def _loading_version(initialize_kv_caches: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the step of `EngineCore.__init__` after which the workers are ready.

    That constructor is what loads plugins in a spawned core, and so cannot be wrapped itself.
    """

    @wraps(initialize_kv_caches)
    def initialize(core: Any, *arguments: Any, **options: Any) -> Any:
        result = initialize_kv_caches(core, *arguments, **options)
        is_first = not hasattr(core, "pydist_start")
        if core.vllm_config.load_config.load_format == _FORMAT and is_first:
            from pydist.integrations.vllm.starting import start_in_core

            start_in_core(core)
        return result

    return initialize


def register() -> None:
    """Add the format. It is named last, so that a vLLM which lacks the hook refuses it."""
    initialize_kv_caches = getattr(EngineCore, "_initialize_kv_caches", None)
    if initialize_kv_caches is None:
        return
    EngineCore._initialize_kv_caches = _loading_version(initialize_kv_caches)
    EngineArgs.create_engine_config = _choosing_version(EngineArgs.create_engine_config)
    register_model_loader(_FORMAT)(PlaceholderLoader)
