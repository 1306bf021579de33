"""Finds the client for what a user passes as an engine. A new kind of engine is added here."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Protocol, TypeAlias

from pydist.core.errors import PydistError
from pydist.integrations.sglang import client as sglang
from pydist.integrations.vllm import client as vllm
from pydist.serving.client import EngineClient, ServerClient
from pydist.serving.http import ApiKey, Http, key_for, url_of


class _Llm(Protocol):
    """A `vllm.LLM`, described without importing vLLM."""

    @property
    def llm_engine(self) -> object: ...


Engine: TypeAlias = str | _Llm


def listed_engines(engines: Engine | Iterable[Engine]) -> list[Engine]:
    """What a user gave as engines, as a list: each engine once, and URLs in one spelling."""
    given = [engines] if isinstance(engines, str) or not isinstance(engines, Iterable) else engines
    listed: list[Engine] = []
    for engine in given:
        if not isinstance(engine, str) and not hasattr(engine, "llm_engine"):
            # The repr of a URL that is bytes, or an object, may hold a password.
            shown = engine if isinstance(engine, int | None) else type(engine).__name__
            raise PydistError(f"an engine is a URL or a vllm.LLM, not {shown}")
        listed.append(url_of(engine) if isinstance(engine, str) else engine)
    return list(dict.fromkeys(listed))


def client_for(engine: Engine, api_key: ApiKey, timeout: timedelta) -> EngineClient:
    """The client of an engine that `listed_engines` gave. It makes no call to the engine yet."""
    if not isinstance(engine, str):
        return vllm.LlmClient(engine)
    http = Http(engine, key_for(engine, api_key), timeout)
    return ServerClient(http, [vllm.recognise, sglang.recognise], vllm.ADVICE)
