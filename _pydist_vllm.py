"""The entry point that every vLLM process runs. It loads pydist only when a trainer calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.metadata import version
from typing import Any

_FOREIGN = ("init_weight_transfer_engine", "update_weights")
"""Only another kind of trainer calls these, or one with pydist 0.2.0."""


def _taking_orders(collective_rpc: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(collective_rpc)
    def call(
        core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if method == "pydist":
            try:
                from pydist.engines.vllm.scheduler import take_order
            except ImportError as error:
                raise RuntimeError(f"pydist needs vLLM 0.24 or later: {error}") from error

            return take_order(core, *args)
        backend = getattr(core.vllm_config.weight_transfer_config, "backend", None)
        if method in _FOREIGN and backend == "pydist":
            raise RuntimeError(
                f"this engine takes weights only from pydist {version('pydist')}; install the same "
                "pydist on both sides, or start it with another weight-transfer backend"
            )
        if method == "reload_weights" and hasattr(core, "pydist_scheduler"):
            core.pydist_scheduler.machine.forget_version()
        return collective_rpc(core, method, timeout, args, kwargs)

    return call


def register() -> None:
    """Names the backend, which vLLM imports if it is chosen, and opens a way to the scheduler."""
    # An older vLLM has no such registry, and any raises if this runs a second time.
    with suppress(ImportError, ValueError):
        from vllm import envs
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.v1.engine.core import EngineCore

        WeightTransferEngineFactory.register_engine(
            "pydist", "pydist.engines.vllm.backend", "Backend"
        )
        EngineCore.collective_rpc = _taking_orders(EngineCore.collective_rpc)
        envs.environment_variables["VLLM_PYDIST_VERSION"] = lambda: version("pydist")
