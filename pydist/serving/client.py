"""How the trainer sends commands to an engine: the interface, and the client of any HTTP server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from pydantic import RootModel

from pydist.core.errors import PydistError
from pydist.serving.http import Http, NoSuchEndpoint, Unauthorized
from pydist.serving.protocol.commands import Command, Status

_INFO_ENDPOINTS = ("pydist/server_info", "server_info?config_format=json")
"""Where a server describes itself: on pydist's route, or else on the engine's own."""

JsonObject = RootModel[dict[str, Any]]


class EngineClient(ABC):
    """The trainer's handle on one engine.

    Its calls raise PydistError if the engine was not started for pydist, and otherwise RankError.
    """

    name: str
    """What messages call the engine."""
    is_local = False
    """Whether each rank of the trainer holds a part of the engine. If not, only rank 0 calls it."""

    @abstractmethod
    def examine(self) -> list[str]:
        """Refuse an engine that cannot be updated. Returns what will make its updates slow."""

    @abstractmethod
    def send(self, command: Command) -> Status:
        """Deliver a command to the `EngineStateMachine`. It runs in a thread, and may hang."""


class KnownServer(Protocol):
    """A server whose kind is known, and with that the route by which it takes commands."""

    remarks: list[str]
    """What the server's user should know, such as what will make its updates slow."""

    def send(self, command: Command) -> Status: ...


Recogniser: TypeAlias = Callable[[Http, dict[str, Any] | None], KnownServer | None]
"""Recognises one kind of server by its /server_info, and returns None for any other kind.

It is given None if the key does not open /server_info. It raises for a server that is unfit.
"""


class ServerClient(EngineClient):
    """The server behind a URL. Its kind is found out again whenever it may have been replaced.

    `advice` says how to start a server, for the error about one that has no route for pydist.
    """

    def __init__(self, http: Http, recognisers: Sequence[Recogniser], advice: str) -> None:
        self.name = http.url
        self._http = http
        self._recognisers = recognisers
        self._advice = advice
        self._server: KnownServer | None = None
        self._may_be_replaced = True

    def _fetch_info(self) -> dict[str, Any]:
        for endpoint in _INFO_ENDPOINTS:
            try:
                return self._http.call(endpoint, JsonObject).root
            except NoSuchEndpoint:
                continue
        raise PydistError(f"it has no route for pydist; {self._advice}")

    def _recognise(self, info: dict[str, Any] | None) -> KnownServer | None:
        for recogniser in self._recognisers:
            if server := recogniser(self._http, info):
                return server
        return None

    def examine(self) -> list[str]:
        try:
            info = self._fetch_info()
        except Unauthorized:
            # The key may open the route for commands and no other.
            server = self._recognise(None)
            if server is None:
                raise
        else:
            server = self._recognise(info)
            if server is None:
                raise PydistError("/server_info did not answer as an engine does")
        self._server = server
        self._may_be_replaced = False
        return server.remarks

    def send(self, command: Command) -> Status:
        if not self._server or (self._may_be_replaced and command.name == "status"):
            self.examine()
        assert self._server is not None
        # A server that fails to answer may come back as another one.
        self._may_be_replaced = True
        status = self._server.send(command)
        self._may_be_replaced = False
        return status
