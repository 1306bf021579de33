"""Gives orders to vLLM, over HTTP or in this process. `scheduler.py` takes them."""

import threading
from typing import Any

import torch
from pydantic import BaseModel

from pydist.core.errors import PydistError
from pydist.core.serving.orders import Order, Status
from pydist.core.serving.states import CHANGED
from pydist.engines.client import EngineClient
from pydist.engines.envelope import status_of, text_of, unequal
from pydist.engines.http import Http, checked
from pydist.engines.server import Server
from pydist.engines.vllm.settings import BACKEND, FLAG, Settings
from pydist.shell.group.devices import get_current_device

ADVICE = f"start vLLM 0.24 or later with VLLM_SERVER_DEV_MODE=1 and {FLAG}"
_MARK = "VLLM_PYDIST_VERSION"
"""pydist's plugin shows itself among vLLM's variables."""


class _ServerInfo(BaseModel):
    vllm_config: Settings
    vllm_env: dict[str, Any] = {}


class _Results(BaseModel):
    results: tuple[dict[str, Any]]


class _Server:
    def __init__(self, http: Http, info: _ServerInfo) -> None:
        self._http, self.remarks = http, info.vllm_config.examine()
        # An order would raise in its workers, after which their replies are out of step for good.
        if _MARK not in info.vllm_env:
            raise unequal("0.2.0")
        assert info.vllm_config.parallel is not None
        self._workers = info.vllm_config.parallel.workers_behind_url
        """Of all its cores. Only the first one's replies come back."""

    def order(self, order: Order) -> Status:
        body = {"method": BACKEND, "args": [text_of(order)]}
        (reply,) = self._http.call("collective_rpc", _Results, body).results
        return status_of(reply, workers=self._workers)


def recognise(http: Http, info: dict[str, Any] | None) -> Server | None:
    if not info or "vllm_config" not in info:
        return None
    return _Server(http, checked(_ServerInfo, info, "/server_info"))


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

    def order(self, order: Order) -> Status:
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
            reply = self._engine.collective_rpc(BACKEND, args=(text_of(order),))[0]
        # Its workers may be threads of the trainer, so it shares a connection with no other engine.
        status = status_of(reply, replica_key=None)
        # While it is paused, `generate` would wait for ever.
        if status.state in CHANGED:
            vars(self._engine)["add_request"] = _barred
        elif vars(self._engine).get("add_request") is _barred:
            del self._engine.add_request
        return status
