"""vLLM's connectors, which move cached KV and encoded images out of an engine and back in."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from pydist.core.errors import PydistError
from pydist.integrations.vllm.compat import PARTS_OF_CONNECTOR, VLLM

_FLAGS = {
    "kv_transfer_config": "--kv-transfer-config or --kv-offloading-size",
    "ec_transfer_config": "--ec-transfer-config",
}
"""The sections of vLLM's config that make a connector, each with how a user sets it."""
_STORES = ("ExampleConnector", "FlexKV", "HF3FS", "LMCache")
"""How the names begin of connectors that keep KV for later requests, and may never drop it."""


def why_no_fence(vllm_config: Any) -> str | None:
    """Why a `CacheFence` would not hold in this engine, or None if it would."""
    for section, flags in _FLAGS.items():
        if VLLM.read(vllm_config, section) is not None:
            return f"its connector ({flags}) keeps a cache under keys that pydist cannot change"
    return None


def refuse_lasting_store(connector: Any) -> None:
    """Refuse an engine whose KV connector would give old weights' KV to later requests.

    vLLM says that it has emptied a connector's cache, even if the connector has no way to do so.
    """
    name = type(connector).__name__
    if name == "MultiConnector":
        VLLM.require(PARTS_OF_CONNECTOR)
        for part in connector._connectors:
            refuse_lasting_store(part)
    elif name.startswith(_STORES) and type(connector).reset_cache is KVConnectorBase_V1.reset_cache:
        raise PydistError(
            f"its {name} keeps KV that an update cannot empty, so later requests would hit what "
            "older weights have cached; start it without that connector, or with "
            "--kv-offloading-backend native"
        )
