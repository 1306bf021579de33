"""What a torn engine's server answers: 503, with a `Retry-After`.

An engine's scheduler refuses the requests, and its server words the reply. That falls short in
these ways, which the middleware here mends:

- No server sends the header, and an older vLLM says 500.
- A stream has said 200 before the scheduler sees its request.
- An older vLLM ends a stream that has no token yet as if it had succeeded.
"""

import json
import re
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any, Protocol, TypeAlias

TORN = "an update of this engine's weights has failed midway; it serves again after the next"
"""What a request is told."""
NO_WHOLE_ADAPTER = "this adapter has no whole version; it is served after its trainer's next update"
"""The same, if only the request's adapter is torn, or has not had its first update."""

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_COMMAND_ROUTES = ("/pydist/order", "/plugin_weight_update")
"""An error from one of these says why an update has failed, and must stay as it is."""
_RETRY_AFTER = (b"retry-after", b"1")
_ERROR_EVENT = b'data: {"error"'
_LAST_EVENT = b"data: [DONE]"
_FINISH_REASON = re.compile(rb'"finish_reason": ?["{]')
_ERROR = {"message": TORN, "type": "ServiceUnavailableError", "param": None, "code": 503}
_BODY = json.dumps({"error": _ERROR}).encode()


class RejectionCheck(Protocol):
    """Tells whether an engine is rejecting requests."""

    async def __call__(self, *, has_failed: bool) -> bool:
        """Unless a request `has_failed`, this is asked for every stream, and must be quick."""


class UnavailableMiddleware:
    """ASGI middleware that turns a torn engine's refusals into 503 with a `Retry-After`."""

    def __init__(self, app: _App, is_rejecting: RejectionCheck) -> None:
        self._app = app
        self._is_rejecting = is_rejecting

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope.get("method") != "POST" or scope["path"].endswith(_COMMAND_ROUTES):
            await self._app(scope, receive, send)
            return
        is_replaced = False
        # Whether a stream has told its client why it ends.
        has_said_why = False

        async def send_mended(message: _Message) -> None:
            nonlocal is_replaced, has_said_why
            if is_replaced:
                return
            if message["type"] == "http.response.start":
                is_replaced = await self._start_reply(message, send)
                return

            body = message.get("body", b"")
            is_error = body[: len(_ERROR_EVENT)] == _ERROR_EVENT
            has_said_why = has_said_why or is_error or bool(_FINISH_REASON.search(body))
            ends_silently = not has_said_why and body[: len(_LAST_EVENT)] == _LAST_EVENT
            if ends_silently and await self._is_rejecting(has_failed=True):
                message["body"] = b"data: " + _BODY + b"\n\n" + body
            await send(message)
            if is_error:
                # It is too late for this stream, but the check will know for the next.
                await self._is_rejecting(has_failed=True)

        await self._app(scope, receive, send_mended)

    async def _start_reply(self, start: _Message, send: _Send) -> bool:
        """Send the start of a reply. Returns whether a whole refusal has gone in its place."""
        headers = list(start.get("headers", ()))
        values = dict(headers)
        is_stream = values.get(b"content-type", b"").startswith(b"text/event-stream")
        has_failed = start["status"] == HTTPStatus.INTERNAL_SERVER_ERROR
        if (is_stream or has_failed) and await self._is_rejecting(has_failed=has_failed):
            headers = [header for header in headers if not header[0].startswith(b"content-")]
            headers.append((b"content-type", b"application/json"))
            headers.append((b"content-length", str(len(_BODY)).encode()))
            headers.append(_RETRY_AFTER)
            status = HTTPStatus.SERVICE_UNAVAILABLE.value
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": _BODY})
            return True

        if start["status"] == HTTPStatus.SERVICE_UNAVAILABLE and _RETRY_AFTER[0] not in values:
            start["headers"] = [*headers, _RETRY_AFTER]
        await send(start)
        return False
