"""Gives orders to vLLM, by `route.py` or in this process. `scheduler.py` takes them."""

import threading
from importlib.metadata import version
from typing import Any

import torch
from pydantic import BaseModel, RootModel

from pydist.core.errors import PydistError
from pydist.integrations.vllm.settings import ORDER_METHOD, ServerInfo, Settings
from pydist.serving.client import EngineClient
from pydist.serving.envelope import status_of, text_of, unequal
from pydist.serving.http import Http, NoSuchEndpoint, checked
from pydist.serving.protocol.commands import Command, Status
from pydist.serving.protocol.states import CHANGED
from pydist.serving.server import Server
from pydist.shell.devices import get_current_device

ADVICE = (
    "install pydist beside vLLM 0.24 or later, name it in VLLM_PLUGINS if that is set, and start "
    "the server with a key in PYDIST_API_KEY"
)
_OPEN_REMARK = "it has no key, so whoever reaches it can replace its weights"
_Reply = RootModel[dict[str, Any]]


class _DevelopmentInfo(BaseModel):
    """vLLM's own /server_info. pydist's plugin shows its version among the variables."""

    vllm_config: dict[str, Any]
    vllm_env: dict[str, Any] = {}


class _Server:
    def __init__(self, http: Http, info: ServerInfo) -> None:
        self._http = http
        self._workers = info.workers
        self.remarks = info.vllm_config.examine()
        if info.is_open:
            self.remarks.insert(0, _OPEN_REMARK)

    def order(self, order: Command) -> Status:
        reply = self._http.call("pydist/order", _Reply, {"order": text_of(order)})
        # The reply is that of the first core, which does not know how many share its URL.
        return status_of(reply.root, workers=self._workers)


def recognise(http: Http, info: dict[str, Any] | None) -> Server | None:
    if not info or "vllm_config" not in info:
        return None
    if "pydist" in info:
        return _Server(http, checked(ServerInfo, info, "/pydist/server_info"))

    # Development mode has answered, and pydist's route has not.
    variables = checked(_DevelopmentInfo, info, "/server_info").vllm_env
    its_version = variables.get("VLLM_PYDIST_VERSION")
    if its_version not in (None, version("pydist")):
        raise unequal(its_version)
    raise PydistError(f"it has no route for pydist; {ADVICE}")


def sampling_settings(http: Http) -> dict[str, Any]:
    """How a server reports log-probabilities, by the names in vLLM's config of the model."""
    try:
        return http.call("pydist/server_info", ServerInfo).sampling
    except NoSuchEndpoint:
        raise PydistError(f"{http.url} has no route for pydist; {ADVICE}") from None


def _give_order(core_client: Any, text: str) -> dict[str, Any]:
    """Call the core of an `LLM`, which runs in a process of its own or in this one."""
    if hasattr(core_client, "call_utility"):
        return dict(core_client.call_utility(ORDER_METHOD, text))
    return dict(getattr(core_client.engine_core, ORDER_METHOD)(text))


def _barred(*_: object, **__: object) -> None:
    raise PydistError("an update failed midway, so this LLM serves nothing until one succeeds")


class LlmClient(EngineClient):
    name, is_local = "the LLM", True

    def __init__(self, llm: Any) -> None:
        self._engine, self._device = llm.llm_engine, get_current_device()
        self._one_at_a_time, self._is_known = threading.Lock(), False

    def examine(self) -> list[str]:
        advice = 'make it with weight_transfer_config={"backend": "pydist"}'
        remarks = Settings.model_validate(self._engine.vllm_config).examine(advice)
        self._is_known = True
        return remarks

    def order(self, order: Command) -> Status:
        if self._device.index:
            torch.accelerator.set_device_index(self._device)
        with self._one_at_a_time:
            if not self._is_known:
                self.examine()
            if (
                order.name == "pause"
                and order.in_flight != "keep"
                and self._engine.has_unfinished_requests()
            ):
                raise PydistError(
                    "it has unfinished requests; finish them, or pass in_flight='keep'"
                )
            reply = _give_order(self._engine.engine_core, text_of(order))
            if self._engine.vllm_config.lora_config:
                numbers = sorted(self._engine.list_loras())
                reply["adapters"] = [f"number {number}" for number in numbers]
        # Its workers may be threads of the trainer, so it shares a connection with no other engine.
        status = status_of(reply, replica_key=None)
        # While it is paused, `generate` would wait for ever.
        if status.state in CHANGED:
            vars(self._engine)["add_request"] = _barred
        elif vars(self._engine).get("add_request") is _barred:
            del self._engine.add_request
        return status
