"""How a gate in SGLang's `TokenizerManager` gives a client 503."""

from http import HTTPStatus
from typing import Any

from fastapi import HTTPException


class _StreamRefusal(ValueError):
    """A stream of /generate has said 200 before it reaches the gate. It sends this as an event."""

    status_code = HTTPStatus.SERVICE_UNAVAILABLE


def refusal_for(body: Any, http_request: Any, reason: str) -> Exception:
    """What `generate_request` raises to give a client 503. Its arguments are the first two."""
    is_native = http_request is not None and http_request.url.path.endswith("/generate")
    if is_native and getattr(body, "stream", False):
        return _StreamRefusal(reason)
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE.value, reason)
