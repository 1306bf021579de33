"""pydist's route in vLLM's API server: the only way by which commands reach it over the network.

    GET  /pydist/server_info   the few settings that a trainer needs, and no secret
    POST /pydist/order         {"order": TEXT}, a command for every core; the reply is a status

Both demand PYDIST_API_KEY, or else the server's --api-key. With neither key they are closed,
unless the user has turned vLLM's development mode on. vLLM's own check of --api-key covers only
/v1 and its like, so the route checks for itself, before it reads a request's body.

Each API-server process has the route, and the engine's state lives in the cores. Beside the route
goes the middleware that words a torn engine's refusals.
"""

import asyncio
import hashlib
import hmac
import os
from argparse import Namespace
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.datastructures import State
from vllm import envs

from pydist.integrations.vllm.adapter_listing import AdapterListing
from pydist.integrations.vllm.adapter_names import adapters_by_number
from pydist.integrations.vllm.compat import ASK_ONE_CORE, VLLM
from pydist.integrations.vllm.settings import COMMAND_METHOD, ServerInfo, VllmSettings
from pydist.serving.envelope import merge_replies
from pydist.serving.http import KEY_VARIABLE
from pydist.serving.unavailable import UnavailableMiddleware

_TRL_SETTINGS = ("logprobs_mode", "return_sampling_mask")
"""What TRL's trainers read of the model's config."""


class _CommandBody(BaseModel):
    order: str


def _keys_of(arguments: Namespace) -> list[str]:
    """The keys that open the route. Any one of them does."""
    if own_key := os.environ.get(KEY_VARIABLE, "").strip():
        return [own_key]
    # As in vLLM, the flag takes the place of the variable.
    server_keys = arguments.api_key or [envs.VLLM_API_KEY]
    if isinstance(server_keys, str):
        server_keys = [server_keys]
    return [key.strip() for key in server_keys if key]


def _digest(key: bytes) -> bytes:
    """What is compared in place of a key, so that not even its length shows in the time taken."""
    return hashlib.sha256(key).digest()


class _KeyGuard:
    """Lets a request through, or raises the reply that turns it away."""

    def __init__(self, keys: list[str], *, is_dev_mode: bool) -> None:
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys if key]
        self.is_open = is_dev_mode and not keys

    async def check(self, request: Request) -> None:
        if self.is_open:
            return
        if not self._digests:
            raise HTTPException(
                HTTPStatus.FORBIDDEN,
                f"this server has no key, and so takes no weights; start it with {KEY_VARIABLE}",
            )
        # Starlette reads a header's bytes as Latin-1, so this gives back the bytes that were sent.
        header = request.headers.get("Authorization", "").encode("latin-1")
        scheme, _, token = header.partition(b" ")
        given = _digest(token.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if scheme.lower() != b"bearer" or not any(matches):
            raise HTTPException(
                HTTPStatus.UNAUTHORIZED,
                f"this server wants its {KEY_VARIABLE}, or if it has none, its --api-key",
                headers={"WWW-Authenticate": "Bearer"},
            )


async def _adapters_of(state: State, pydists: list[str]) -> list[str]:
    """The LoRA adapters that requests can ask for. Workers are not told when one is unloaded."""
    if not state.vllm_config.lora_config:
        return []
    if hasattr(state, "openai_serving_models"):
        return sorted(state.openai_serving_models.lora_requests)
    return adapters_by_number(await state.engine_client.list_loras(), pydists)


async def _ask_cores(state: State, text: str) -> dict[str, Any]:
    """Send a command to all of this server's cores. vLLM's own call returns only one's reply."""
    VLLM.require(ASK_ONE_CORE)
    client = state.engine_client.engine_core
    calls = [
        client._call_utility_async(COMMAND_METHOD, text, engine=core)
        for core in client.core_engines
    ]
    return merge_replies(await asyncio.gather(*calls))


class _RejectionCheck:
    """The `RejectionCheck` of one API-server process. A busy core answers only between steps."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.is_suspected = False
        """Whether this process has had a sign that the engine is torn. Only then does it ask."""

    async def __call__(self, *, has_failed: bool) -> bool:
        if not has_failed and not self.is_suspected:
            return False
        is_rejecting = False
        # A core that has died cannot say, and the request's own error is then the right one.
        with suppress(Exception):
            cores = self._state.engine_client.engine_core
            is_rejecting = await cores.call_utility_async("pydist_is_rejecting")
        self.is_suspected = is_rejecting
        return is_rejecting


def attach(app: FastAPI) -> None:
    """Add the route to vLLM's app, which has its arguments by now, and no engine yet."""
    guard = _KeyGuard(_keys_of(app.state.args), is_dev_mode=envs.VLLM_SERVER_DEV_MODE)
    router = APIRouter(prefix="/pydist", dependencies=[Depends(guard.check)])
    rejection = _RejectionCheck(app.state)
    app.add_middleware(UnavailableMiddleware, is_rejecting=rejection)
    listing = AdapterListing(app.state, partial(_ask_cores, app.state))
    if getattr(app.state.args, "enable_lora", False):
        listing.wrap_server()

    @router.get("/server_info")
    async def server_info(request: Request) -> JSONResponse:
        config = request.app.state.vllm_config
        settings = VllmSettings.model_validate(config)
        assert settings.parallel is not None
        info = ServerInfo(
            pydist=version("pydist"),
            vllm_config=settings,
            workers=settings.parallel.workers_behind_url,
            is_open=guard.is_open,
            sampling={name: getattr(config.model_config, name, None) for name in _TRL_SETTINGS},
        )
        return JSONResponse(info.model_dump(mode="json", by_alias=True))

    # FastAPI would read a declared body before it ran the guard, so this reads its own.
    @router.post("/order")
    async def command(request: Request) -> JSONResponse:
        try:
            body = _CommandBody.model_validate_json(await request.body())
        except ValidationError:
            raise HTTPException(HTTPStatus.BAD_REQUEST, 'send {"order": TEXT}') from None
        reply = await listing.pass_on(body.order)
        if reply.get("state") == "torn":
            rejection.is_suspected = True
        adapters = await _adapters_of(request.app.state, reply.get("adapters", []))
        return JSONResponse(reply | {"adapters": adapters})

    app.include_router(router, include_in_schema=False)
