"""What a core has its workers run. It is apart, so that a core need not import all their code."""

from typing import Any


def handle_in_worker(vllm_worker: Any, text: str, has_slept: bool) -> tuple[object, ...]:
    """The core sends this function to each worker, by `collective_rpc`."""
    from pydist.integrations.vllm.backend import handle_command

    return handle_command(vllm_worker, text, has_slept)
