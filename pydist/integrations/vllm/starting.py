"""The three parts of `--load-format pydist`: in the server, in each core, and in each worker."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic import ValidationError

from pydist.core.errors import PydistError, RankError, explain
from pydist.integrations.vllm.settings import VllmSettings
from pydist.serving.worker.first_load import FirstLoad, StartOptions, WorkerModels
from pydist.shell.collective import collective

_CALL_NAME = "--load-format pydist"
_EXAMPLE = """--model-loader-extra-config '{"place": "s3://bucket/run", "revision": 17}'"""

# vLLM shows only the messages of its own loggers, unless they are warnings.
_logger = logging.getLogger("vllm.pydist")


class _WorkerStart(NamedTuple):
    """What a worker has loaded, or why it has not."""

    folder: str = ""
    version: str = ""
    """As text, since vLLM's messages carry no integer of over 64 bits."""
    failure: str | None = None


def _parsed(extra_config: object) -> StartOptions:
    try:
        return StartOptions.model_validate(extra_config or {})
    except ValidationError as error:
        raise PydistError(
            f"{_CALL_NAME} needs a place, and takes revision, skip and allow_different too, as in "
            f"{_EXAMPLE}; {explain(error)}"
        ) from None


def resolved_options(extra_config: object) -> Mapping[str, Any]:
    """In the server. The user's options, with the version on which all its cores are to start."""
    return _parsed(extra_config).resolved().model_dump(mode="json")


def start_in_core(core: Any) -> None:
    """In a core. Have the workers load the version, and label the engine with it."""
    options = _parsed(core.vllm_config.load_config.model_loader_extra_config)
    try:
        VllmSettings.model_validate(core.vllm_config).examine("leave --weight-transfer-config out")
        replies = core.model_executor.collective_rpc(_start_in_worker)
        starts = [_WorkerStart(*fields) for fields in replies]
        failure = next((start.failure for start in starts if start.failure), None)
        if failure:
            raise PydistError(failure)
    except PydistError as error:
        raise PydistError(f"this engine cannot start on {options.place}: {error}") from None

    folder, version, _ = starts[0]
    # The state machine is made at the first command, and reads this then.
    core.pydist_start = (folder, int(version))
    core.sleep = partial(_sleep, core, core.sleep)
    if hasattr(core, "set_weight_version"):
        core.set_weight_version(version)
    _logger.info("pydist has loaded version %s of %s", version, options.place)


def _sleep(
    core: Any, sleep: Callable[..., Any], level: int = 1, *arguments: Any, **options: Any
) -> Any:
    """The core's `sleep`. From level 2 on it discards the version that the engine started on."""
    if level > 1:
        core.pydist_start = None
    return sleep(level, *arguments, **options)


def _start_in_worker(vllm_worker: Any) -> tuple[object, ...]:
    """In a worker. Load the version, and return the fields of a `_WorkerStart`."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_tp_group, get_world_group

    from pydist.integrations.vllm.backend import start_weight_update
    from pydist.integrations.vllm.drafts import drafts_of
    from pydist.integrations.vllm.receiver import VllmReceiver

    config = vllm_worker.vllm_config
    options = _parsed(config.load_config.model_loader_extra_config)
    is_float16 = str(config.model_config.dtype) == "torch.float16"
    receiver = VllmReceiver(vllm_worker.weight_transfer_engine.model, config, vllm_worker.device)
    models = WorkerModels(receiver, drafts_of(vllm_worker), get_tp_group().cpu_group)
    try:
        # The dp ranks of a mixture of experts are in this group too, and those of no other model.
        with collective(get_world_group().cpu_group, _CALL_NAME) as channel:
            first_load = FirstLoad(channel, options, is_float16=is_float16)
            start_weight_update(vllm_worker)
            with set_current_vllm_config(config):
                manifest = first_load.fill(models)
            vllm_worker.finish_weight_update()
    except (PydistError, RankError) as error:
        return tuple(_WorkerStart(failure=str(error)))
    return tuple(_WorkerStart(manifest.folder, str(manifest.version)))
