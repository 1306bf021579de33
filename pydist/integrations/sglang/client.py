"""Gives orders to SGLang, over HTTP. `frontend.py` takes them."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Json

from pydist.core.errors import PydistError, RankError
from pydist.integrations.sglang.settings import HANDLER, Settings
from pydist.serving.envelope import status_of, text_of
from pydist.serving.http import Http, checked
from pydist.serving.protocol.commands import Command, Status
from pydist.serving.server import Server


class _Reply(BaseModel):
    message: Json[dict[str, Any]]


class _Server:
    def __init__(self, http: Http) -> None:
        self._http, self.remarks = http, list[str]()

    def order(self, order: Command) -> Status:
        body = {"handler": HANDLER, "payload": {"order": text_of(order)}}
        return status_of(self._http.call("plugin_weight_update", _Reply, body).message)


def recognise(http: Http, info: dict[str, Any] | None) -> Server | None:
    server = _Server(http)
    if info is None:  # Its admin key does not open what its --api-key guards.
        with suppress(PydistError, RankError):
            server.order(Command(name="status"))
            return server
    if not info or "internal_states" not in info:
        return None
    # Without the plugin, an order would first wait for all of its requests.
    if HANDLER not in info:
        raise PydistError(
            f"this SGLang {info.get('version')!s:.20} has not loaded pydist's plugin; install "
            "pydist beside SGLang 1.0 or later, and name it in SGLANG_PLUGINS if that is set"
        )
    checked(Settings, info, "/server_info").examine()
    return server
