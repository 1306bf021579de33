"""The parts of vLLM's config that matter to pydist, read from the object or from its JSON."""

import hashlib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pydist.core.errors import PydistError
from pydist.core.values import Degree

BACKEND = "pydist"
COMMAND_METHOD = "pydist_order"
"""The method that takes commands, which pydist's plugin gives to vLLM's core."""
_BACKEND_ADVICE = (
    "start it with PYDIST_API_KEY on every host, and with no --weight-transfer-config or with "
    """--weight-transfer-config '{"backend": "pydist"}'"""
)


class _ConfigSection(BaseModel):
    """A section of vLLM's config. The fields of its subclasses have vLLM's own names."""

    model_config = ConfigDict(from_attributes=True, protected_namespaces=())


class _TransferConfig(_ConfigSection):
    backend: str


class _ModelConfig(_ConfigSection):
    dtype: Annotated[str, BeforeValidator(lambda dtype: str(dtype).removeprefix("torch."))]
    quantization: str | None = None
    model_impl: str = ""
    runner: str = ""
    convert: str = ""


class _ParallelConfig(_ConfigSection):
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
        workers_per_core = (
            self.tensor_parallel_size
            * self.pipeline_parallel_size
            * self.prefill_context_parallel_size
        )
        if self.is_balanced_outside:
            return workers_per_core * self.data_parallel_size_local
        return workers_per_core * self.data_parallel_size


class _LoraConfig(_ConfigSection):
    max_lora_rank: int


class _UvaConfig(_ConfigSection):
    cpu_offload_gb: float = 0


class _PrefetchConfig(_ConfigSection):
    offload_group_size: int = 0


class _OffloadConfig(_ConfigSection):
    offload_backend: str = "auto"
    uva: _UvaConfig = _UvaConfig()
    prefetch: _PrefetchConfig = _PrefetchConfig()


class VllmSettings(_ConfigSection):
    """The settings that decide what a server's workers hold, and how it is written."""

    transfer: _TransferConfig | None = Field(None, alias="weight_transfer_config")
    model: _ModelConfig | None = Field(None, alias="model_config")
    parallel: _ParallelConfig | None = Field(None, alias="parallel_config")
    lora: _LoraConfig | None = Field(None, alias="lora_config")
    offload: _OffloadConfig = Field(_OffloadConfig(), alias="offload_config")

    @property
    def replica_key(self) -> str:
        """A digest of the settings, which is equal for servers that hold a model alike."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def slow_causes(self) -> list[str]:
        """The settings because of which every tensor must go whole through vLLM's loader."""
        causes = []
        if self.lora:
            causes.append("--enable-lora")
        if self.offload != _OffloadConfig():
            causes.append("weight offloading")
        if self.model and self.model.quantization not in (None, "fp8"):
            causes.append(f"its quantisation, {self.model.quantization}")
        return causes

    def examine(self, advice: str = _BACKEND_ADVICE) -> list[str]:
        """Refuse an engine that cannot be updated. Returns what will make its updates slow."""
        if self.transfer is None or self.transfer.backend != BACKEND:
            backend = "none" if self.transfer is None else self.transfer.backend
            raise PydistError(f"its weight-transfer backend is {backend:.40}, not pydist; {advice}")
        if self.model is None or self.parallel is None:
            raise PydistError("its config has no model or no parallel sizes, as vLLM's has")
        if self.parallel.enable_eplb:
            raise PydistError("expert load balancing (--enable-eplb) moves experts while it serves")
        placement = self.parallel.expert_placement_strategy
        if placement != "linear":
            raise PydistError(f"--expert-placement-strategy must be linear, not {placement}")
        return [f"because of {cause}, every tensor is sent whole" for cause in self.slow_causes]


class ServerInfo(BaseModel):
    """What pydist's route tells of its server. vLLM's whole config would show --hf-token."""

    pydist: str
    """The version of pydist that the server has."""
    vllm_config: VllmSettings
    workers: Degree
    """How many workers the cores behind this URL have."""
    is_open: bool = False
    """Whether the route demands no key."""
    sampling: dict[str, Any] = {}
    """The settings that TRL's trainers ask a server for."""
