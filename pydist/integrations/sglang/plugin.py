"""The entry point that every SGLang process runs. It loads no more of pydist than it must."""

import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any


def _in_frontend(plain: Callable[..., Any], manager: Any, obj: Any, *more: Any) -> Any:
    if obj.handler != "pydist":
        return plain(manager, obj, *more)
    from pydist.integrations.sglang.frontend import take_order

    return take_order(manager, obj.payload)


def _in_worker(plain: Callable[..., Any], updater: Any, request: Any) -> Any:
    if request.handler != "pydist":
        return plain(updater, request)
    from pydist.integrations.sglang.backend import take_request

    return take_request(updater.scheduler, request.payload)


def _marked(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return plain(*arguments, **options) | {"pydist": version("pydist")}


def _building(plain: Callable[..., Any], model_config: Any, *more: Any, **options: Any) -> Any:
    model = plain(model_config, *more, **options)
    if model_config.quantization:
        from pydist.integrations.sglang.rebuilding import record

        record(model)
    return model


def _with_admin_key(server_args: Any, previous: Callable[[Any], None]) -> None:
    """SGLang opens its weight routes only to its admin key, which by default is PYDIST_API_KEY."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(server_args)
    key = os.environ.get("PYDIST_API_KEY", "").strip()
    if key and not resolving_view(server_args).admin_api_key:
        declare_resolution(server_args, "pydist", admin_api_key=key)


_HOOKS: dict[str, Callable[..., Any]] = {
    "managers.tokenizer_control_mixin.TokenizerControlMixin.plugin_weight_update": _in_frontend,
    "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    ".plugin_weight_update": _in_worker,
    "entrypoints.server_utils.build_server_info": _marked,
    "model_loader.loader._initialize_model": _building,
}


def register() -> None:
    """Opens a way from /plugin_weight_update to the frontend, and from there to the workers."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    register_resolution_hook("handle_admin_api_key_env")(_with_admin_key)
    for target, hook in _HOOKS.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
