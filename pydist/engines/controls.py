"""The few orders that a trainer gives a vLLM engine, over HTTP or in its own process."""

import hashlib
import json
import re
import urllib.request
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import timedelta
from http.client import HTTPException
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.error import HTTPError
from urllib.parse import urlsplit

from pydist.core.errors import PydistError, RankError

InFlight: TypeAlias = Literal["wait", "abort", "keep"]

BACKEND = "pydist"
_MOST_REPLY_BYTES = 16 << 20
_BRIEF_SECONDS = 10.0
_SHAPING = {
    "model_config": "dtype quantization model_impl runner convert",
    "parallel_config": "tensor_parallel_size pipeline_parallel_size enable_expert_parallel",
    "lora_config": "max_lora_rank",
    "offload_config": "offload_backend uva prefetch",
}
"""The settings that decide what a server's workers hold, and how it is written."""
_AWAKE = re.compile(rb'^vllm:engine_sleep_state\{.*sleep_state="awake".*\} (\S+)', re.MULTILINE)


class Outline(NamedTuple):
    workers: int
    may_sleep: bool
    kind: str | None
    """Equal for servers that hold a model alike, and so can pass its weights to one another."""


class Control(ABC):
    @abstractmethod
    def outline(self) -> Outline:
        """Raises PydistError if the engine was not started for pydist."""

    def silence(self) -> str | None:
        """Why it does not answer, if it does not. Asking takes a few seconds at most."""
        return None

    @abstractmethod
    def order(self, name: str, **arguments: object) -> None:
        """One of vLLM's weight-transfer calls."""

    @abstractmethod
    def is_paused(self) -> bool:
        """Also true when it is asleep."""

    @abstractmethod
    def wake_weights(self) -> bool:
        """Returns whether the rest is asleep. A paused engine stays paused."""

    @abstractmethod
    def pause(self, mode: InFlight) -> None:
        """Also drops whatever was cached from the weights."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def bar(self) -> None:
        """Refuse all requests until `resume`."""


def url_of(text: str) -> str:
    """Also takes the base URL of an OpenAI client, and a bare host and port."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or parts.query or parts.fragment or "@" in parts.netloc:
        raise PydistError(f"an engine's URL must be like http://host:8000, not {text!r:.80}")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


class Server(Control):
    def __init__(self, url: str, api_key: str | None, timeout: timedelta) -> None:
        self._url, self._api_key, self._seconds = url, api_key, timeout.total_seconds()

    def _fetch(self, route: str, body: object = None, seconds: float | None = None) -> bytes:
        """A GET, unless there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self._url}/{route}", data, {"Content-Type": "application/json"}
        )
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
        try:
            with urllib.request.urlopen(request, timeout=seconds or self._seconds) as reply:
                return bytes(reply.read(_MOST_REPLY_BYTES))
        except HTTPError as error:
            with error:
                text = error.read(1000).decode(errors="replace")
            if error.code == 404:
                raise PydistError(
                    f"it has no /{route}; start vLLM 0.35 or later with VLLM_SERVER_DEV_MODE=1"
                ) from None
            raise RankError(f"/{route} gave {error.code}: {text}") from None
        except (OSError, HTTPException) as error:
            raise RankError(f"/{route} got no answer: {error}") from None

    def _call(self, route: str, body: object = None, seconds: float | None = None) -> Any:
        try:
            return json.loads(self._fetch(route, body, seconds))
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise PydistError(f"/{route} did not answer in JSON, as vLLM does") from None

    def outline(self) -> Outline:
        config = self._call("server_info?config_format=json")["vllm_config"]
        # Asking would raise in its workers, after which their replies are out of step for good.
        if (config.get("weight_transfer_config") or {}).get("backend") != BACKEND:
            raise PydistError("""start it with --weight-transfer-config '{"backend": "pydist"}'""")
        may_sleep = config["model_config"]["enable_sleep_mode"]
        facts = [
            (config.get(part) or {}).get(x) for part, xs in _SHAPING.items() for x in xs.split()
        ]
        kind = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
        return Outline(self._call("get_world_size")["world_size"], may_sleep, kind)

    def silence(self) -> str | None:
        try:
            self._call("is_paused", None, min(self._seconds, _BRIEF_SECONDS))
        except (PydistError, RankError) as error:
            return str(error)
        return None

    def order(self, name: str, **arguments: object) -> None:
        self._call(name, arguments, _BRIEF_SECONDS if name.startswith("shutdown") else None)

    def is_paused(self) -> bool:
        return bool(self._call("is_paused")["is_paused"])

    def wake_weights(self) -> bool:
        # Waking also ends a mere pause, and only the metrics tell the two apart.
        with suppress(PydistError, RankError):
            if set(_AWAKE.findall(self._fetch("metrics"))) == {b"1.0"}:
                return False
        if self._call("wake_up?tags=weights", {})["status"] == "sleeping":
            return True
        self.pause("keep")
        return False

    def pause(self, mode: InFlight) -> None:
        self._call(f"pause?mode={mode}&clear_cache=true", {})

    def resume(self) -> None:
        self._call("resume", {})

    def bar(self) -> None:
        self.pause("abort")


def _barred(*_: object, **__: object) -> None:
    raise PydistError("an update failed midway, so this LLM serves nothing until one succeeds")


class InProcess(Control):
    """A `vllm.LLM`. It runs nothing between calls to `generate`, and so needs no pause."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._engine = llm, llm.llm_engine

    def outline(self) -> Outline:
        config = self._engine.vllm_config
        if getattr(getattr(config, "weight_transfer_config", None), "backend", None) != BACKEND:
            raise PydistError('make it with weight_transfer_config={"backend": "pydist"}')
        parallel = config.parallel_config
        is_own_worker = parallel.distributed_executor_backend == "external_launcher"
        workers = 1 if is_own_worker else parallel.world_size
        return Outline(workers, config.model_config.enable_sleep_mode, None)

    def order(self, name: str, **arguments: object) -> None:
        if name == "finish_weight_update":
            self._llm.finish_weight_update(**arguments)
            if arguments:
                vars(self._engine).pop("add_request", None)
        else:
            getattr(self._llm, name)(*[arguments] * bool(arguments))

    def is_paused(self) -> bool:
        return bool(self._engine.is_sleeping())

    def wake_weights(self) -> bool:
        if is_awake := self._engine.wake_up(["weights"]):
            self._engine.sleep(level=0, mode="keep")
        return not is_awake

    def pause(self, mode: InFlight) -> None:
        if mode != "keep" and self._engine.has_unfinished_requests():
            raise PydistError("it has unfinished requests; finish them, or pass in_flight='keep'")
        if not self._engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise RankError("it would not reset its prefix cache")
        self._engine.reset_encoder_cache()

    def resume(self) -> None:
        pass

    def bar(self) -> None:
        # A pause would make `generate` wait for ever.
        vars(self._engine)["add_request"] = _barred
