"""What vLLM calls one of pydist's adapters, alike in its API servers, cores and workers."""

import zlib

from vllm.lora.request import LoRARequest

_SCHEME = "pydist:"
_FIRST_ID = 1 << 30
"""vLLM counts its own adapters' ids from 1, and keeps ids as 32-bit integers."""


def lora_id_of(name: str) -> int:
    """An adapter's id. It follows from the name, so no process has to ask another."""
    return _FIRST_ID + zlib.crc32(name.encode()) % _FIRST_ID


def lora_request_for(name: str) -> LoRARequest:
    """What a request carries to ask for an adapter. Its path is of no file."""
    return LoRARequest(lora_name=name, lora_int_id=lora_id_of(name), lora_path=_SCHEME + name)


def is_pydists(lora_request: LoRARequest) -> bool:
    return bool(lora_request.lora_path.startswith(_SCHEME))
