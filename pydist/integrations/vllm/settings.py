"""The parts of vLLM's config that matter to pydist, read from the object or from its JSON."""

import hashlib
import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pydist.core.errors import PydistError
from pydist.core.values import Degree

BACKEND = "pydist"
ORDER_METHOD = "pydist_order"
"""The method that pydist's plugin gives to vLLM's core."""
_BACKEND_ADVICE = (
    "start it with PYDIST_API_KEY on every host, and with no --weight-transfer-config or with "
    """--weight-transfer-config '{"backend": "pydist"}'"""
)


class _Part(BaseModel):
    model_config = ConfigDict(from_attributes=True, protected_namespaces=())


class _Transfer(_Part):
    backend: str


class _Model(_Part):
    dtype: Annotated[str, BeforeValidator(lambda dtype: str(dtype).removeprefix("torch."))]
    quantization: str | None = None
    model_impl: str = ""
    runner: str = ""
    convert: str = ""


class _Parallel(_Part):
    tensor_parallel_size: Degree
    pipeline_parallel_size: Degree
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    expert_placement_strategy: str = "linear"
    prefill_context_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_size_local: int = Field(1, exclude=True)
    data_parallel_external_lb: bool = False
    data_parallel_hybrid_lb: bool = False

    @property
    def is_balanced_outside(self) -> bool:
        """Whether each host's dp ranks have a URL of their own."""
        return self.data_parallel_external_lb or self.data_parallel_hybrid_lb

    @property
    def workers_behind_url(self) -> int:
        sizes = (self.tensor_parallel_size, self.pipeline_parallel_size)
        cores = (
            self.data_parallel_size_local if self.is_balanced_outside else self.data_parallel_size
        )
        return math.prod(sizes) * self.prefill_context_parallel_size * cores


class _Lora(_Part):
    max_lora_rank: int


class _Uva(_Part):
    cpu_offload_gb: float = 0


class _Prefetch(_Part):
    offload_group_size: int = 0


class _Offload(_Part):
    offload_backend: str = "auto"
    uva: _Uva = _Uva()
    prefetch: _Prefetch = _Prefetch()


class Settings(_Part):
    """They decide what a server's workers hold, and how it is written."""

    transfer: _Transfer | None = Field(None, alias="weight_transfer_config")
    model: _Model | None = Field(None, alias="model_config")
    parallel: _Parallel | None = Field(None, alias="parallel_config")
    lora: _Lora | None = Field(None, alias="lora_config")
    offload: _Offload = Field(_Offload(), alias="offload_config")

    @property
    def replica_key(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def slow_causes(self) -> list[str]:
        causes = {"--enable-lora": self.lora, "weight offloading": self.offload != _Offload()}
        method = self.model and self.model.quantization
        causes[f"its quantisation, {method}"] = method not in (None, "fp8")
        return [cause for cause, is_on in causes.items() if is_on]

    def examine(self, advice: str = _BACKEND_ADVICE) -> list[str]:
        """Refuse an engine that cannot be updated. Returns what will make its updates slow."""
        if self.transfer is None or self.transfer.backend != BACKEND:
            backend = "none" if self.transfer is None else self.transfer.backend
            raise PydistError(f"its weight-transfer backend is {backend:.40}, not pydist; {advice}")
        if self.model is None or self.parallel is None:
            raise PydistError("its config has no model or no parallel sizes, as vLLM's has")
        if self.parallel.enable_eplb:
            raise PydistError("expert load balancing (--enable-eplb) moves experts while it serves")
        if (placement := self.parallel.expert_placement_strategy) != "linear":
            raise PydistError(f"--expert-placement-strategy must be linear, not {placement}")
        return [f"because of {cause}, every tensor is sent whole" for cause in self.slow_causes]


class ServerInfo(BaseModel):
    """What pydist's route tells of its server. vLLM's whole config would show --hf-token."""

    pydist: str
    """The version of pydist that the server has."""
    vllm_config: Settings
    workers: Degree
    """How many workers the cores behind this URL have."""
    is_open: bool = False
    """Whether the route demands no key."""
    sampling: dict[str, Any] = {}
    """The settings that TRL's trainers ask a server for."""
