"""The entry point that every SGLang process runs. It loads no more of pydist than it must.

Each hook here runs around one of SGLang's functions, and gets that function as `original`.
"""

import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any


def _in_frontend(original: Callable[..., Any], manager: Any, obj: Any, *more: Any) -> Any:
    """Take a trainer's command, and leave other plugins' requests to SGLang."""
    if obj.handler != "pydist":
        return original(manager, obj, *more)
    from pydist.integrations.sglang.frontend import handle_in_frontend

    return handle_in_frontend(manager, obj.payload)


def _in_worker(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    """Take the frontend's call to a worker."""
    if request.handler != "pydist":
        return original(updater, request)
    from pydist.integrations.sglang.backend import handle_in_worker

    return handle_in_worker(updater.scheduler, request.payload)


def _with_version(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Add pydist's version to /server_info, by which a trainer knows of this plugin."""
    return original(*arguments, **options) | {"pydist": version("pydist")}


def _recording_layers(
    original: Callable[..., Any], model_config: Any, *more: Any, **options: Any
) -> Any:
    """Record a quantised model's layers as they are built, before they are loaded."""
    model = original(model_config, *more, **options)
    if model_config.quantization:
        from pydist.integrations.sglang.rebuilding import record_layers

        record_layers(model)
    return model


def _noting_drafts(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    """Before a sleep, note what a draft may lose."""
    if updater.draft_worker is not None:
        from pydist.integrations.sglang.drafts import before_sleep

        before_sleep(updater)
    return original(updater, request)


def _with_admin_key(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Make PYDIST_API_KEY the default of the admin key, which alone opens the weight routes.

    A server that has such a key also loads a real draft beside a dummy target.
    """
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    previous(server_args)
    key = os.environ.get("PYDIST_API_KEY", "").strip()
    if key and not resolving_view(server_args).admin_api_key:
        declare_resolution(server_args, "pydist", admin_api_key=key)

    # Only a server that has an admin key can be for pydist. Dummy weights are for its target alone.
    arguments = resolving_view(server_args)
    draft_path = arguments.speculative_draft_model_path
    if arguments.admin_api_key and arguments.load_format == "dummy" and draft_path:
        from pydist.serving.dummy_starts import has_weights_apart

        is_apart = has_weights_apart(draft_path, arguments.model_path)
        if is_apart and arguments.speculative_draft_load_format is None:
            declare_resolution(server_args, "pydist", speculative_draft_load_format="auto")


_HOOKS: dict[str, Callable[..., Any]] = {
    "managers.tokenizer_control_mixin.TokenizerControlMixin.plugin_weight_update": _in_frontend,
    "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    ".plugin_weight_update": _in_worker,
    "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    ".release_memory_occupation": _noting_drafts,
    "entrypoints.server_utils.build_server_info": _with_version,
    "model_loader.loader._initialize_model": _recording_layers,
}


def register() -> None:
    """Open a way from /plugin_weight_update to the frontend, and from there to the workers."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    register_resolution_hook("handle_admin_api_key_env")(_with_admin_key)
    for target, hook in _HOOKS.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
