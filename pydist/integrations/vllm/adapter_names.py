"""What vLLM calls one of pydist's adapters, alike in its API servers, cores and workers."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

_SCHEME = "pydist:"
_FIRST_ID = 1 << 30
"""vLLM counts its own adapters' ids from 1, and keeps ids as 32-bit integers."""


def lora_id_of(name: str) -> int:
    """An adapter's id. It follows from the name, so no process has to ask another."""
    return _FIRST_ID + zlib.crc32(name.encode()) % _FIRST_ID


def adapters_by_number(ids: Iterable[int], pydists: Sequence[str]) -> list[str]:
    """The adapters of an engine that knows only the ids of all but pydist's."""
    others = sorted(lora_id for lora_id in ids if lora_id not in map(lora_id_of, pydists))
    return [*pydists, *(f"number {lora_id}" for lora_id in others)]


def lora_request_for(name: str) -> Any:
    """The `LoRARequest` with which a request asks for an adapter. Its path is of no file."""
    # A trainer imports this module, and need not have vLLM.
    from vllm.lora.request import LoRARequest

    return LoRARequest(lora_name=name, lora_int_id=lora_id_of(name), lora_path=_SCHEME + name)


def is_pydists(lora_request: Any) -> bool:
    return bool(lora_request.lora_path.startswith(_SCHEME))
