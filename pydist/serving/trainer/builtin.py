"""Finds the client for what a user passes as an engine. A new kind of engine is added here."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Protocol, TypeAlias

from pydist.core.errors import PydistError
from pydist.integrations.sglang import client as sglang
from pydist.integrations.vllm import client as vllm
from pydist.serving.client import EngineClient
from pydist.serving.http import Http, url_of
from pydist.serving.keys import ApiKey as ApiKey
from pydist.serving.keys import key_for
from pydist.serving.server import ServerClient


class _Llm(Protocol):
    @property
    def llm_engine(self) -> object: ...


Engine: TypeAlias = str | _Llm


def listed_engines(engines: Engine | Iterable[Engine]) -> list[Engine]:
    """URLs in one spelling, and each engine once."""
    given = [engines] if isinstance(engines, str) or not isinstance(engines, Iterable) else engines
    found: list[Engine] = []
    for engine in given:
        if not isinstance(engine, str) and not hasattr(engine, "llm_engine"):
            # The repr of a URL that is bytes, or an object, may hold a password.
            shown = engine if isinstance(engine, int | None) else type(engine).__name__
            raise PydistError(f"an engine is a URL or a vllm.LLM, not {shown}")
        found.append(url_of(engine) if isinstance(engine, str) else engine)
    return list(dict.fromkeys(found))


def client_for(engine: Engine, api_key: ApiKey, timeout: timedelta) -> EngineClient:
    """`engine` is one of those that `listed_engines` gives."""
    if not isinstance(engine, str):
        return vllm.LlmClient(engine)
    http = Http(engine, key_for(engine, api_key), timeout)
    return ServerClient(http, [vllm.recognise, sglang.recognise], vllm.ADVICE)
