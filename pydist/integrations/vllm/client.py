"""Sends commands to vLLM: to a server by `route.py`, or to an `LLM` in this process."""

from importlib.metadata import version
from typing import Any

import torch
from pydantic import BaseModel

from pydist.core.errors import PydistError
from pydist.integrations.vllm.adapter_names import adapters_by_number
from pydist.integrations.vllm.llm_gate import gate_of
from pydist.integrations.vllm.settings import COMMAND_METHOD, ServerInfo, VllmSettings
from pydist.serving.client import EngineClient, JsonObject, KnownServer
from pydist.serving.envelope import decode_status, encode_command, version_mismatch
from pydist.serving.http import Http, NoSuchEndpoint, parse_reply
from pydist.serving.protocol.commands import Command, Status
from pydist.shell.devices import get_current_device

ADVICE = (
    "install pydist beside vLLM 0.24 or later, name it in VLLM_PLUGINS if that is set, and start "
    "the server with a key in PYDIST_API_KEY"
)
_OPEN_REMARK = "it has no key, so whoever reaches it can replace its weights"


class _DevelopmentInfo(BaseModel):
    """vLLM's own /server_info. pydist's plugin shows its version among the variables."""

    vllm_config: dict[str, Any]
    vllm_env: dict[str, Any] = {}


class _VllmServer:
    """A vLLM server that has pydist's route."""

    def __init__(self, http: Http, info: ServerInfo) -> None:
        self._http = http
        self._workers = info.workers
        self.remarks = info.vllm_config.examine()
        if info.is_open:
            self.remarks.insert(0, _OPEN_REMARK)

    def send(self, command: Command) -> Status:
        reply = self._http.call("pydist/order", JsonObject, {"order": encode_command(command)})
        # The reply is that of the first core, which does not know how many share its URL.
        return decode_status(reply.root, workers=self._workers)


def recognise(http: Http, info: dict[str, Any] | None) -> KnownServer | None:
    """The `Recogniser` of vLLM."""
    if not info or "vllm_config" not in info:
        return None
    if "pydist" in info:
        return _VllmServer(http, parse_reply(ServerInfo, info, "/pydist/server_info"))

    # Development mode has answered, and pydist's route has not.
    variables = parse_reply(_DevelopmentInfo, info, "/server_info").vllm_env
    server_version = variables.get("VLLM_PYDIST_VERSION")
    if server_version not in (None, version("pydist")):
        raise version_mismatch(server_version)
    raise PydistError(f"it has no route for pydist; {ADVICE}")


def server_info_of(http: Http) -> ServerInfo:
    """What a server tells of itself on pydist's route."""
    try:
        return http.call("pydist/server_info", ServerInfo)
    except NoSuchEndpoint:
        raise PydistError(f"{http.url} has no route for pydist; {ADVICE}") from None


def _call_core(core_client: Any, text: str) -> dict[str, Any]:
    """Call the core of an `LLM`, which runs in a process of its own or in this one."""
    if hasattr(core_client, "call_utility"):
        return dict(core_client.call_utility(COMMAND_METHOD, text))
    return dict(getattr(core_client.engine_core, COMMAND_METHOD)(text))


class LlmClient(EngineClient):
    """The client of a `vllm.LLM`. Each rank of the trainer has its own, or its part of one."""

    name = "the LLM"
    is_local = True

    def __init__(self, llm: Any) -> None:
        self._engine = llm.llm_engine
        self._device = get_current_device()
        self._gate = gate_of(self._engine)
        self._is_examined = False

    def examine(self) -> list[str]:
        advice = 'make it with weight_transfer_config={"backend": "pydist"}'
        remarks = VllmSettings.model_validate(self._engine.vllm_config).examine(advice)
        self._is_examined = True
        return remarks

    def send(self, command: Command) -> Status:
        # This runs in a new thread, which begins on device 0.
        if self._device.index:
            torch.accelerator.set_device_index(self._device)
        with self._gate.turn_for_command():
            if not self._is_examined:
                self.examine()
            # An `LLM` runs only when its user calls it, so a pause cannot end its requests.
            must_end_requests = command.name == "pause" and command.in_flight != "keep"
            if must_end_requests and self._engine.has_unfinished_requests():
                raise PydistError(
                    "it has unfinished requests; finish them, or pass in_flight='keep'"
                )
            reply = _call_core(self._engine.engine_core, encode_command(command))
            if self._engine.vllm_config.lora_config:
                ids = self._engine.list_loras()
                reply["adapters"] = adapters_by_number(ids, reply.get("adapters", ()))
            # Its workers may be threads of the trainer, so it shares a connection with no other.
            status = decode_status(reply, replica_key=None)
            self._gate.note_reply(command, status.state)
        return status
