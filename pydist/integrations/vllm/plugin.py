"""The entry point that every vLLM process runs. It loads pydist only in an engine that is for it.

Three things in vLLM are changed:

1. A server that has PYDIST_API_KEY gets pydist's weight-transfer backend, unless it names another.
2. A server that has that key or that backend gets pydist's route, which checks the key.
3. The core gets a method that takes commands. The route calls it, and so does a trainer that holds
   an `LLM`. None of vLLM's own routes can: `/collective_rpc` only names methods of the workers.

`draft_hooks.py` has two more changes, for an engine that decodes speculatively.
`load_format.py` adds `--load-format pydist`.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.metadata import version
from typing import Any

from pydist.integrations.vllm.draft_hooks import loading_real_drafts, noting_drafts

_BACKEND = "pydist"
_FOREIGN_METHODS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "pydist",
    "pydist_order",
)
"""The workers' methods that only another kind of trainer calls, or one with pydist 0.3.0."""


def _has_key() -> bool:
    return bool(os.environ.get("PYDIST_API_KEY", "").strip())


def _backend_of(owner: Any) -> object:
    """The name of the weight-transfer backend in vLLM's arguments or config, or None."""
    transfer = getattr(owner, "weight_transfer_config", None)
    if isinstance(transfer, dict):
        return transfer.get("backend")
    return getattr(transfer, "backend", None)


def _choosing_backend(create_engine_config: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `EngineArgs.create_engine_config`, to make the first change."""

    @wraps(create_engine_config)
    def create(arguments: Any, usage_context: Any = None, *more: Any, **options: Any) -> Any:
        from vllm.config import WeightTransferConfig
        from vllm.usage.usage_lib import UsageContext

        # A trainer has the key too, and an `LLM` that it makes, such as a judge, stays as it is.
        is_server = usage_context == UsageContext.OPENAI_API_SERVER
        if is_server and _has_key() and arguments.weight_transfer_config is None:
            arguments.weight_transfer_config = WeightTransferConfig(backend=_BACKEND)
        return create_engine_config(arguments, usage_context, *more, **options)

    return create


def _adding_route(register_routers: Callable[..., None]) -> Callable[..., None]:
    """Wrap the function that adds vLLM's routes, to make the second change."""

    @wraps(register_routers)
    def register_with_ours(app: Any, *more: Any, **options: Any) -> None:
        register_routers(app, *more, **options)
        if _has_key() or _backend_of(app.state.args) == _BACKEND:
            from pydist.integrations.vllm.route import attach

            attach(app)

    return register_with_ours


def _handle_command(core: Any, text: str) -> Any:
    """The core's method that takes commands, which is the third change."""
    from pydist.integrations.vllm.scheduler import handle_in_core

    return handle_in_core(core, text)


def _is_rejecting(core: Any) -> bool:
    """The core's method by which a server learns that its requests are being refused."""
    return hasattr(core, "pydist_scheduler") and core.pydist_scheduler.is_rejecting


def _shielding_backend(collective_rpc: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the core's `collective_rpc`, so that no other caller reaches pydist's backend.

    Development mode's routes want no key, and all that lead to a backend pass through here.
    """

    @wraps(collective_rpc)
    def call(
        core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _backend_of(core.vllm_config) == _BACKEND:
            if method in _FOREIGN_METHODS:
                raise RuntimeError(
                    f"this engine takes weights only from pydist {version('pydist')}; install the "
                    "same pydist on both sides, or start it with another weight-transfer backend"
                )
            if method == "shutdown_weight_transfer_engine":
                # The caller cannot have connected, and must not close pydist's connection.
                return []
        if method == "reload_weights":
            core.pydist_start = None
            if hasattr(core, "pydist_scheduler"):
                core.pydist_scheduler.machine.forget_version()
        return collective_rpc(core, method, timeout, args, kwargs)

    return call


def register() -> None:
    """Name the backend, which vLLM imports only if it is chosen, and make the three changes."""
    # An older vLLM has no such registry, and any raises if this runs a second time.
    with suppress(ImportError, ValueError):
        from vllm import envs
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.engine.arg_utils import EngineArgs
        from vllm.entrypoints import serve
        from vllm.v1.engine.core import EngineCore

        WeightTransferEngineFactory.register_engine(
            _BACKEND, "pydist.integrations.vllm.backend", "VllmBackend"
        )
        EngineArgs.create_engine_config = _choosing_backend(EngineArgs.create_engine_config)
        EngineArgs.create_engine_config = loading_real_drafts(EngineArgs.create_engine_config)
        EngineCore.sleep = noting_drafts(EngineCore.sleep)
        EngineCore.pydist_order = _handle_command
        EngineCore.pydist_is_rejecting = _is_rejecting
        EngineCore.collective_rpc = _shielding_backend(EngineCore.collective_rpc)
        envs.environment_variables["VLLM_PYDIST_VERSION"] = lambda: version("pydist")
        if register_routers := getattr(serve, "register_vllm_serve_api_routers", None):
            serve.register_vllm_serve_api_routers = _adding_route(register_routers)

        from pydist.integrations.vllm import load_format

        load_format.register()
