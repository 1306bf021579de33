"""HTTP calls to a server: its URL, its key, and replies that are checked against a type.

A call carries a key, and may carry an invitation. So it goes straight to the server that the user
named: `http.client` knows of no proxy variables, and follows no redirects. No message here
ever holds a key.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import closing
from datetime import timedelta
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from pydist.core.errors import PydistError, RankError, explain
from pydist.serving.protocol.steps import UnfitError

Reply = TypeVar("Reply", bound=BaseModel)
ApiKey: TypeAlias = str | Mapping[str, str] | None
"""One key for all servers, or a mapping from URL to key. The default is PYDIST_API_KEY."""

KEY_VARIABLE = "PYDIST_API_KEY"

_MOST_REPLY_BYTES = 16 << 20
_MOST_QUOTED_CHARACTERS = 1000
_ENDPOINT = re.compile(
    r"(/v1(/(chat/completions|completions|embeddings|messages|models|responses))?"
    r"|/docs|/generate|/health|/metrics|/ping|/server_info|/version)$",
    re.IGNORECASE,
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_URL_RULE = "an engine's URL must be like http://host:8000"


class NoSuchEndpoint(PydistError):
    """The server answered 404."""


class Unauthorized(UnfitError):
    """The server answered 401 or 403. To ask again would not help, so it is bad input too."""


def url_of(text: str) -> str:
    """A server's URL in one spelling, which holds no secret and so may be shown anywhere.

    It also takes a bare host and port, and the URL of one of the server's usual endpoints.
    """
    # A password may hold any character, so no parser can tell which part is safe to quote.
    if "@" in text or "?" in text:
        raise PydistError(
            f"{_URL_RULE}, with no user, password or query; "
            "put the server's key in PYDIST_API_KEY, or give it as api_key="
        )
    text = text.partition("#")[0].strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise PydistError(f"{_URL_RULE}, not {text!r:.80}")
    root_path = _ENDPOINT.sub("", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc.lower()}{root_path}"


def key_for(url: str, api_key: ApiKey) -> str:
    """The key of the server at `url`, which is spelt as `url_of` gives it. Empty if it has none."""
    key = _keys_by_url(api_key).get(url) if isinstance(api_key, Mapping) else api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "")
    if not isinstance(key, str):
        raise PydistError(
            f"api_key must be a str, or a mapping from URL to str, not {type(key).__name__}"
        )
    # A key that was read from a file ends in a newline.
    return key.strip()


def _keys_by_url(keys: Mapping[str, str]) -> dict[str, str]:
    """The same mapping, with each URL in the one spelling that engines are known by."""
    keys_by_url: dict[str, str] = {}
    for given_url, key in keys.items():
        try:
            url = url_of(given_url)
        except (PydistError, TypeError, AttributeError):
            # The usual error quotes the text, which is a key if the mapping is the wrong way round.
            raise PydistError("api_key must map URLs like http://host:8000 to keys") from None
        if keys_by_url.setdefault(url, key) != key:
            raise PydistError(f"api_key gives two keys for {url}; give one")
    return keys_by_url


def parse_reply(kind: type[Reply], reply: bytes | dict[str, Any], path: str) -> Reply:
    """What the route at `path` has answered, as a `kind`. Raises PydistError if it is not one."""
    try:
        if isinstance(reply, bytes):
            return kind.model_validate_json(reply)
        return kind.model_validate(reply)
    except ValidationError as error:
        raise PydistError(f"{path} did not answer as an engine does ({explain(error)})") from None


class Http:
    """An HTTP client of one server. `key` is sent as a Bearer token, unless it is empty."""

    def __init__(self, url: str, key: str, timeout: timedelta) -> None:
        self.url = url
        self._key = key
        self._seconds = timeout.total_seconds()

    def call(self, endpoint: str, kind: type[Reply], body: object = None) -> Reply:
        """GET an endpoint, or POST to it if there is a body, and return the reply as a `kind`."""
        path = "/" + endpoint.partition("?")[0]
        try:
            status, reply = self._exchange(endpoint, body)
        except (OSError, HTTPException, UnicodeError) as error:
            raise RankError(f"{path} got no answer: {self._quoted(str(error))}") from None

        if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            return parse_reply(kind, reply, path)
        if status == HTTPStatus.NOT_FOUND:
            raise NoSuchEndpoint(f"it has no {path}")
        if status < HTTPStatus.BAD_REQUEST:
            raise RankError(
                f"{path} gave {status}, a redirect, which a key must not follow; "
                "give the URL at which the server itself answers"
            )
        fact = f"{path} gave {status}: {self._quoted(reply.decode(errors='replace'))}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            sent = "the key that was sent did not open it" if self._key else "no key was sent"
            raise Unauthorized(
                f"{fact}; {sent}; give the api_key that it wants, or set PYDIST_API_KEY to it"
            )
        raise RankError(fact)

    def _exchange(self, endpoint: str, body: object) -> tuple[int, bytes]:
        """The status and the body of the server's reply."""
        parts = urlsplit(self.url)
        method = "GET" if body is None else "POST"
        data = None if body is None else json.dumps(body).encode()
        headers = self._headers()
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(connect(parts.netloc, timeout=self._seconds)) as connection:
            connection.request(method, f"{parts.path}/{endpoint}", data, headers)
            with connection.getresponse() as reply:
                return reply.status, reply.read(_MOST_REPLY_BYTES)

    def _headers(self) -> dict[str, bytes]:
        headers = {"Content-Type": b"application/json"}
        # http.client would refuse such a key too, and quote it.
        if _CONTROL_CHARACTER.search(self._key):
            raise PydistError(
                "its key has a line break or another control character inside, which HTTP cannot "
                "carry; correct PYDIST_API_KEY or api_key"
            )
        if self._key:
            headers["Authorization"] = b"Bearer " + self._key.encode(errors="surrogateescape")
        return headers

    def _quoted(self, text: str) -> str:
        """The start of what a server said, without the key, which some proxies repeat."""
        if self._key:
            as_json = json.dumps(self._key)[1:-1]
            for spelling in (self._key, as_json):
                text = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", text)
        return text[:_MOST_QUOTED_CHARACTERS]
