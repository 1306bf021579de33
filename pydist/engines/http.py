"""Calls to a server, whose replies are checked against a type."""

import json
import re
import urllib.request
from datetime import timedelta
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from pydist.core.errors import PydistError, RankError, explain

Reply = TypeVar("Reply", bound=BaseModel)

_MOST_REPLY_BYTES = 16 << 20
_ENDPOINT = re.compile(
    r"(/v1(/(chat/completions|completions|embeddings|messages|models|responses))?"
    r"|/docs|/generate|/health|/metrics|/ping|/server_info|/version)$",
    re.IGNORECASE,
)


class NoSuchEndpoint(PydistError):
    pass


class Unauthorized(RankError):
    pass


def url_of(text: str) -> str:
    """Also takes a bare host and port, and the URL of one of the server's usual endpoints."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or parts.query or "@" in parts.netloc:
        raise PydistError(f"an engine's URL must be like http://host:8000, not {text!r:.80}")
    return f"{parts.scheme}://{parts.netloc.lower()}{_ENDPOINT.sub('', parts.path.rstrip('/'))}"


def checked(kind: type[Reply], reply: bytes | dict[str, Any], path: str) -> Reply:
    try:
        if isinstance(reply, bytes):
            return kind.model_validate_json(reply)
        return kind.model_validate(reply)
    except ValidationError as error:
        raise PydistError(f"{path} did not answer as an engine does ({explain(error)})") from None


class Http:
    def __init__(self, url: str, api_key: str | None, timeout: timedelta) -> None:
        self.url, self._api_key, self._seconds = url, api_key, timeout.total_seconds()

    def call(self, endpoint: str, kind: type[Reply], body: object = None) -> Reply:
        """A GET, unless there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/{endpoint}", data, {"Content-Type": "application/json"}
        )
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
        path = "/" + endpoint.partition("?")[0]
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as reply:
                return checked(kind, reply.read(_MOST_REPLY_BYTES), path)
        except HTTPError as error:
            with error:
                text = error.read(1000).decode(errors="replace")
            if error.code == 404:
                raise NoSuchEndpoint(f"it has no {path}") from None
            fact = f"{path} gave {error.code}: {text}"
            if error.code in (401, 403):
                raise Unauthorized(f"{fact}; give the api_key that it wants") from None
            raise RankError(fact) from None
        except (OSError, HTTPException) as error:
            raise RankError(f"{path} got no answer: {error}") from None
