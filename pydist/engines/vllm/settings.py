"""The parts of vLLM's config that matter to pydist, read from the object or from its JSON."""

import hashlib
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pydist.core.errors import PydistError

BACKEND = "pydist"
"""Also the name of the method by which orders reach the scheduler's process."""
FLAG = """--weight-transfer-config '{"backend": "pydist"}'"""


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
    tensor_parallel_size: int
    pipeline_parallel_size: int
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    expert_placement_strategy: str = "linear"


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

    def examine(self, advice: str = f"start it with {FLAG}") -> list[str]:
        """Refuse an engine that cannot be updated. Returns what will make its updates slow."""
        if self.transfer is None or self.transfer.backend != BACKEND:
            raise PydistError(advice)
        if self.model is None or self.parallel is None:
            raise PydistError("its config has no model or no parallel sizes, as vLLM's has")
        if self.parallel.enable_eplb:
            raise PydistError("expert load balancing (--enable-eplb) moves experts while it serves")
        if (placement := self.parallel.expert_placement_strategy) != "linear":
            raise PydistError(f"--expert-placement-strategy must be linear, not {placement}")
        if (method := self.model.quantization) not in (None, "fp8"):
            raise PydistError(
                f"its weights are quantised ({method}), and pydist knows only block FP8"
            )
        causes = {"--enable-lora": self.lora, "weight offloading": self.offload != _Offload()}
        return [
            f"because of {x}, every tensor is sent whole" for x, is_on in causes.items() if is_on
        ]
