"""pydist's adapters in vLLM's API server, which finds an adapter by a request's `model`.

The cores know which adapters there are, and each of their replies says so. A server may have
several API processes, of which only one sees a reply. So a process also asks the cores when it is
given a model that it does not know, and when it lists its models.
"""

from collections.abc import Awaitable, Callable
from functools import wraps
from http import HTTPStatus
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import State

from pydist.integrations.vllm import compat
from pydist.integrations.vllm.adapter_names import is_pydists, lora_id_of, lora_request_for
from pydist.integrations.vllm.compat import VLLM
from pydist.serving.envelope import encode_command, unfit_reply
from pydist.serving.protocol.commands import Command
from pydist.serving.protocol.tenants import BEGINNINGS
from pydist.serving.unavailable import NO_WHOLE_ADAPTER


class AdapterListing:
    """Keeps one API process's table of adapters true. It wraps what reads or changes the table.

    Args:
        state: The app's state, which has no engine yet.
        ask_cores: Sends a command's JSON to the server's cores, and returns their reply.
    """

    def __init__(self, state: State, ask_cores: Callable[[str], Awaitable[dict[str, Any]]]) -> None:
        self._state = state
        self._ask_cores = ask_cores
        self._suspects: set[str] = set()
        """The adapters that were torn when this process last heard of them."""

    def wrap_server(self) -> None:
        """Call this before the server takes requests."""
        wrappers: list[tuple[str, Any]] = [
            *((path, self._check_model) for path in compat.CHECK_MODEL),
            (compat.LIST_MODELS, self._list_models),
            (compat.LOAD_ADAPTER, self._load),
            (compat.UNLOAD_ADAPTER, self._unload),
        ]
        for path, wrapper in wrappers:
            alternatives = [each.rpartition(".") for each in path.split(" | ")]
            owner = VLLM.get(" | ".join(owner for owner, _, _ in alternatives))
            _wrap(owner, alternatives[0][2], wrapper)

    @property
    def _models(self) -> Any:
        return self._state.openai_serving_models

    @property
    def _has_table(self) -> bool:
        """Whether the server has LoRA, and serves models by name."""
        has_models = hasattr(self._state, "openai_serving_models")
        return has_models and bool(self._state.vllm_config.lora_config)

    def _is_ours(self, name: str) -> bool:
        lora_request = self._models.lora_requests.get(name)
        return lora_request is not None and is_pydists(lora_request)

    # For pydist's route

    async def pass_on(self, text: str) -> dict[str, Any]:
        """Send a command's JSON to the cores, unless it asks for a name that is taken."""
        try:
            command = Command.model_validate_json(text)
        except ValidationError:
            # The cores know how to answer another version of pydist.
            return await self._ask_cores(text)
        needs_name = command.adapter and command.name in BEGINNINGS and self._has_table
        if needs_name and (refusal := self._why_taken(command.adapter)):
            return unfit_reply(refusal)
        reply = await self._ask_cores(text)
        self._note(command, reply)
        return reply

    def _why_taken(self, name: str) -> str | None:
        if self._models.is_base_model(name):
            return f"its base model is called {name}; choose another adapter_name"
        if name in self._models.lora_requests and not self._is_ours(name):
            return (
                f"it serves an adapter called {name} that was loaded from a file; unload that, "
                "choose another adapter_name, or use lora='merge'"
            )
        return None

    def _note(self, command: Command, reply: dict[str, Any]) -> None:
        """Bring the table up to date with the cores' reply to a command."""
        if "state" not in reply or not self._has_table:
            return
        table = self._models.lora_requests
        for name in list(filter(self._is_ours, table)):
            if name not in reply["adapters"]:
                del table[name]
        for name in reply["adapters"]:
            table.setdefault(name, lora_request_for(name))
        # While an update is healing the adapter, its requests wait in the cores.
        if reply["state"] != "torn" or command.name == "pause":
            self._suspects.discard(command.adapter)
        elif command.adapter and command.name in ("write", "release"):
            self._suspects.add(command.adapter)

    async def _refresh(self, adapter: str = "") -> None:
        await self.pass_on(encode_command(Command(name="status", adapter=adapter)))

    # What takes the place of vLLM's own methods

    async def _check_model(self, check: Any, serving: Any, request: Any) -> Any:
        name = getattr(request, "model", None)
        if name and self._has_table:
            if name in self._suspects:
                await self._refresh(name)
                if name in self._suspects:
                    return _error(NO_WHOLE_ADAPTER, HTTPStatus.SERVICE_UNAVAILABLE)
            elif name not in self._models.lora_requests and not self._models.is_base_model(name):
                await self._refresh()
        return await check(serving, request)

    async def _list_models(self, list_models: Any, models: Any) -> Any:
        if self._has_table and getattr(self._state.args, "api_server_count", None) not in (None, 1):
            await self._refresh()
        return await list_models(models)

    async def _load(self, load: Any, models: Any, request: Any, *more: Any, **options: Any) -> Any:
        # vLLM loads the adapters of its command line before the state has its models.
        if self._has_table and self._is_ours(request.lora_name):
            message = f"a trainer keeps {request.lora_name} up to date; unload it first"
            return _error(message, HTTPStatus.BAD_REQUEST)
        return await load(models, request, *more, **options)

    async def _unload(self, unload: Any, models: Any, request: Any) -> Any:
        is_ours = self._has_table and self._is_ours(request.lora_name)
        reply = await unload(models, request)
        # vLLM itself tells no core, and they would go on listing the adapter.
        if is_ours:
            await models.engine_client.remove_lora(lora_id_of(request.lora_name))
            await self._refresh()
        return reply


def _error(message: str, status: HTTPStatus) -> Any:
    kind = status.phrase.replace(" ", "") + "Error"
    return VLLM.get(compat.ERROR_RESPONSE)(message, kind, status)


def _wrap(owner: type, name: str, wrapper: Callable[..., Awaitable[Any]]) -> None:
    """Have a class's method go through `wrapper`, whose first argument is the method as it was."""
    method = getattr(owner, name)

    @wraps(method)
    async def wrapped(*arguments: Any, **options: Any) -> Any:
        return await wrapper(method, *arguments, **options)

    setattr(owner, name, wrapped)
