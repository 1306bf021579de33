"""Gives orders to vLLM, over HTTP or in this process. `scheduler.py` takes them."""

import secrets
import threading
from importlib.metadata import version
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.job.messages import PROTOCOL
from pydist.core.serving.orders import Order, Status
from pydist.core.serving.states import CHANGED
from pydist.core.values import Degree
from pydist.engines.client import EngineClient
from pydist.engines.http import Http, NoSuchEndpoint
from pydist.engines.vllm.settings import BACKEND, FLAG, Settings
from pydist.shell.group.devices import get_current_device

_MARK = "VLLM_PYDIST_VERSION"
"""pydist's plugin shows itself among vLLM's variables."""


class _ServerInfo(BaseModel):
    vllm_config: Settings
    vllm_env: dict[str, Any] = {}


class _WorldSize(BaseModel):
    world_size: Degree


class _Results(BaseModel):
    results: tuple[dict[str, Any]]


def _unequal(theirs: object) -> PydistError:
    return PydistError(
        f"it has pydist {theirs!s:.40}, and the trainer {version('pydist')}; "
        "install the same pydist on both sides"
    )


def _text(order: Order) -> str:
    """An engine takes its name from the first trainer that asks about it."""
    changes = {"instance": secrets.token_hex(8)} if order.name == "status" else {}
    return order.model_copy(update=changes).model_dump_json()


def _status(reply: dict[str, Any], **profile: object) -> Status:
    if reply.get("protocol") != PROTOCOL:
        raise _unequal(reply.get("pydist", "of an unknown version"))
    if "unfit" in reply:
        raise PydistError(str(reply["unfit"]))
    try:
        status = Status.model_validate(reply)
    except ValidationError as error:
        raise PydistError(f"it did not answer as pydist does ({explain(error)})") from None
    return status.model_copy(update={"profile": status.profile.model_copy(update=profile)})


class ServerClient(EngineClient):
    def __init__(self, http: Http) -> None:
        self.name, self._http, self._is_known = http.url, http, False
        self._workers = 1
        """Of all its cores. Only the first one's replies come back."""

    def examine(self) -> list[str]:
        try:
            info = self._http.call("server_info?config_format=json", _ServerInfo)
        except NoSuchEndpoint as error:
            advice = f"start vLLM 0.35 or later with VLLM_SERVER_DEV_MODE=1 and {FLAG}"
            raise PydistError(f"{error}; {advice}") from None
        remarks = info.vllm_config.examine()
        # An order would raise in its workers, after which their replies are out of step for good.
        if _MARK not in info.vllm_env:
            raise _unequal("0.2.0")
        self._workers = self._http.call("get_world_size", _WorldSize).world_size
        self._is_known = True
        return remarks

    def order(self, order: Order) -> Status:
        if not self._is_known and order.name == "status":
            self.examine()
        self._is_known = False  # Unless it answers: it may come back as another server.
        body = {"method": BACKEND, "args": [_text(order)]}
        status = _status(
            self._http.call("collective_rpc", _Results, body).results[0], workers=self._workers
        )
        self._is_known = True
        return status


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
            reply = self._engine.collective_rpc(BACKEND, args=(_text(order),))[0]
        # Its workers may be threads of the trainer, so it shares a connection with no other engine.
        status = _status(reply, replica_key=None)
        # While it is paused, `generate` would wait for ever.
        if status.state in CHANGED:
            vars(self._engine)["add_request"] = _barred
        elif vars(self._engine).get("add_request") is _barred:
            del self._engine.add_request
        return status
