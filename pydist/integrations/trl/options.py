"""The options of `use_in_trl`, and what both kinds of trainer do with them."""

import inspect
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple, Self

from pydist.core.errors import PydistError
from pydist.integrations.vllm.client import server_info_of
from pydist.serving.http import Http, key_for
from pydist.serving.trainer.connect import connect_engines
from pydist.serving.trainer.reports import UpdateReport

_OF_UPDATE = ("in_flight", "keep_kv_cache", "drain_timeout", "max_unavailable", "verify")
_INFO_TIMEOUT = timedelta(seconds=60)


class TrlOptions(NamedTuple):
    """A user's keyword arguments, by the call that takes them."""

    of_connect: dict[str, Any]
    of_update: dict[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Sort the options, and refuse one that neither call takes."""
        of_update = {name: value for name, value in options.items() if name in _OF_UPDATE}
        of_connect = {name: value for name, value in options.items() if name not in _OF_UPDATE}
        try:
            inspect.signature(connect_engines).bind(None, None, **of_connect)
        except TypeError as error:
            raise PydistError(
                f"use_in_trl takes the options of connect_engines and of update: {error}"
            ) from None
        return cls(of_connect, of_update)

    @property
    def adapter_name(self) -> str | None:
        """The model that requests must ask for, if only an adapter is sent."""
        if self.of_connect.get("lora") != "adapter":
            return None
        default = inspect.signature(connect_engines).parameters["adapter_name"].default
        return str(self.of_connect.get("adapter_name", default))

    def server_info(self, url: str) -> dict[str, Any]:
        """The part of vLLM's config that TRL's trainers read, without its development mode."""
        http = Http(url, key_for(url, self.of_connect.get("api_key")), _INFO_TIMEOUT)
        info = server_info_of(http)
        lora = info.vllm_config.lora
        parallel = info.vllm_config.parallel
        return {
            "model_config": info.sampling,
            # TRL wants a slot for each version that is in use, and pydist keeps only one.
            "lora_config": lora.model_dump() | {"max_loras": sys.maxsize} if lora else None,
            "parallel_config": parallel.model_dump() if parallel else None,
        }


def log_report(trainer: Any, report: UpdateReport) -> None:
    """Add an update's figures to the metrics of a trainer, if it keeps any."""
    metrics = getattr(trainer, "_metrics", {})
    if "train" in metrics:
        for name, value in report.metrics().items():
            metrics["train"][name].append(value)
