"""A server behind a URL, whose kind is found out again whenever it may have been replaced."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from pydantic import RootModel

from pydist.core.errors import PydistError
from pydist.core.serving.orders import Order, Status
from pydist.engines.client import EngineClient
from pydist.engines.http import Http, NoSuchEndpoint, Unauthorized


class Server(Protocol):
    remarks: list[str]
    """What will make its updates slow."""

    def order(self, order: Order) -> Status: ...


Recogniser: TypeAlias = Callable[[Http, dict[str, Any] | None], Server | None]
"""Given its /server_info, or None if the key does not open that. Refuses one that is unfit."""


class ServerClient(EngineClient):
    def __init__(self, http: Http, recognisers: Sequence[Recogniser], advice: str) -> None:
        self.name, self._http, self._recognisers, self._advice = http.url, http, recognisers, advice
        self._server: Server | None = None
        self._is_known = False

    def _recognised(self, info: dict[str, Any] | None) -> Server | None:
        return next(filter(None, (each(self._http, info) for each in self._recognisers)), None)

    def examine(self) -> list[str]:
        try:
            info = self._http.call("server_info?config_format=json", RootModel[dict[str, Any]])
        except NoSuchEndpoint as error:
            raise PydistError(f"{error}; {self._advice}") from None
        except Unauthorized:
            if not (server := self._recognised(None)):
                raise
        else:
            if not (server := self._recognised(info.root)):
                raise PydistError("/server_info did not answer as an engine does")
        self._server, self._is_known = server, True
        return server.remarks

    def order(self, order: Order) -> Status:
        if not self._server or (not self._is_known and order.name == "status"):
            self.examine()
        assert self._server is not None
        self._is_known = False  # Unless it answers: it may come back as another server.
        status = self._server.order(order)
        self._is_known = True
        return status
