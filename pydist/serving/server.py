"""A server behind a URL, whose kind is found out again whenever it may have been replaced."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from pydantic import RootModel

from pydist.core.errors import PydistError
from pydist.serving.client import EngineClient
from pydist.serving.http import Http, NoSuchEndpoint, Unauthorized
from pydist.serving.protocol.commands import Command, Status

_INFO_ENDPOINTS = ("pydist/server_info", "server_info?config_format=json")
"""Where a server describes itself: on pydist's route, or else on the engine's own."""
_Info = RootModel[dict[str, Any]]


class Server(Protocol):
    remarks: list[str]
    """What its user should know, such as what will make its updates slow."""

    def order(self, order: Command) -> Status: ...


Recogniser: TypeAlias = Callable[[Http, dict[str, Any] | None], Server | None]
"""Given its /server_info, or None if the key does not open that. Refuses one that is unfit."""


class ServerClient(EngineClient):
    def __init__(self, http: Http, recognisers: Sequence[Recogniser], advice: str) -> None:
        self.name = http.url
        self._http = http
        self._recognisers = recognisers
        self._advice = advice
        self._server: Server | None = None
        self._is_known = False

    def _fetch_info(self) -> dict[str, Any]:
        for endpoint in _INFO_ENDPOINTS:
            try:
                return self._http.call(endpoint, _Info).root
            except NoSuchEndpoint:
                continue
        raise PydistError(f"it has no route for pydist; {self._advice}")

    def _recognised(self, info: dict[str, Any] | None) -> Server | None:
        for recognise in self._recognisers:
            if server := recognise(self._http, info):
                return server
        return None

    def examine(self) -> list[str]:
        try:
            info = self._fetch_info()
        except Unauthorized:
            # The key may open the route for orders and no other.
            server = self._recognised(None)
            if server is None:
                raise
        else:
            server = self._recognised(info)
            if server is None:
                raise PydistError("/server_info did not answer as an engine does")
        self._server = server
        self._is_known = True
        return server.remarks

    def order(self, order: Command) -> Status:
        if not self._server or (not self._is_known and order.name == "status"):
            self.examine()
        assert self._server is not None
        self._is_known = False  # Unless it answers: it may come back as another server.
        status = self._server.order(order)
        self._is_known = True
        return status
