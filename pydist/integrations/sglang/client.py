"""Sends commands to an SGLang server, where `frontend.py` takes them."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Json

from pydist.core.errors import PydistError, RankError
from pydist.integrations.sglang.settings import HANDLER, SglangSettings
from pydist.serving.client import KnownServer
from pydist.serving.envelope import decode_status, encode_command
from pydist.serving.http import Http, parse_reply
from pydist.serving.protocol.commands import Command, Status


class _PluginReply(BaseModel):
    message: Json[dict[str, Any]]


class _SglangServer:
    """An SGLang server that has loaded pydist's plugin."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self.remarks: list[str] = []

    def send(self, command: Command) -> Status:
        body = {"handler": HANDLER, "payload": {"order": encode_command(command)}}
        return decode_status(self._http.call("plugin_weight_update", _PluginReply, body).message)


def recognise(http: Http, info: dict[str, Any] | None) -> KnownServer | None:
    """The `Recogniser` of SGLang."""
    server = _SglangServer(http)
    if info is None:
        # SGLang's admin key does not open what its --api-key guards, so only a command can tell.
        with suppress(PydistError, RankError):
            server.send(Command(name="status"))
            return server
    if not info or "internal_states" not in info:
        return None
    # Without the plugin, a command would first wait for all of its requests.
    if HANDLER not in info:
        raise PydistError(
            f"this SGLang {info.get('version')!s:.20} has not loaded pydist's plugin; install "
            "pydist beside SGLang 1.0 or later, and name it in SGLANG_PLUGINS if that is set"
        )
    parse_reply(SglangSettings, info, "/server_info").examine()
    return server
