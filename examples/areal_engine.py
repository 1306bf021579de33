"""AReaL's FSDP engine, with pydist in place of its gather and broadcast."""

import os
from typing import Any

from areal.engine.fsdp_engine import FSDPEngine

import pydist


class PydistEngine(FSDPEngine):  # type: ignore[misc]
    def _init_weight_update_from_distributed(self, meta: Any) -> None:
        urls = os.environ["AREAL_LLM_SERVER_ADDRS"].split(",")
        key = os.getenv("SGLANG_ADMIN_API_KEY")
        self.engines = pydist.connect_engines(urls, self.model, api_key=key)

    def _update_weights_from_distributed(self, meta: Any) -> None:
        self.engines.update(version=meta.version, in_flight="abort")  # AReaL resubmits them.
