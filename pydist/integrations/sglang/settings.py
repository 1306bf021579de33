"""The arguments of an SGLang server that matter to pydist."""

import hashlib

from pydantic import BaseModel, ConfigDict, Field

from pydist.core.errors import PydistError

HANDLER = "pydist"
"""The name by which commands pass through /plugin_weight_update."""

_OUTLIVES = "keeps a KV cache that would outlive the weights that made it"
_MOVES_EXPERTS = "moves experts while it serves"
_UNFIT = {
    "pp_size": "gives an order to one stage at a time, and pydist needs all at once",
    "enable_dp_attention_local_control_broadcast": "gives an order to one shard at a time",
    "tokenizer_worker_num": "starts several frontends, and pydist holds requests back in one",
    "disaggregation_mode": "splits requests between servers, which cannot pause apart",
    "enable_eplb": _MOVES_EXPERTS,
    "elastic_ep_backend": _MOVES_EXPERTS,
    "hicache_storage_backend": _OUTLIVES,
    "enable_lmcache": _OUTLIVES,
    "enable_flexkv": _OUTLIVES,
    "enable_unified_cache_external_linker": _OUTLIVES,
}
"""The arguments that must have their defaults, each with what it does otherwise."""
_UNFENCED = {
    "enable_streaming_session": "lets a later request go on over the KV of an earlier one",
    "radix_cache_backend": "chooses a cache whose keys pydist does not know",
    "enable_mm_global_cache": "keeps encoded images where pydist cannot drop them",
}
"""The arguments with which a `CacheFence` would not hold, each with why not."""


class SglangSettings(BaseModel):
    """The settings that decide what a server's workers hold, and how it is written."""

    model_config = ConfigDict(protected_namespaces=())

    tp_size: int
    dp_size: int = 1
    ep_size: int = 1
    attn_dp_size: int | None = None
    attn_cp_size: int | None = None
    moe_dp_size: int | None = None
    moe_dense_tp_size: int | None = None
    shared_experts_tp_size: int | None = None
    enable_shared_experts_attn_tp: bool = False
    enable_dp_lm_head: bool = False
    lm_head_vp_size: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    model_impl: str = "auto"
    moe_runner_backend: str = "auto"
    enable_lora: bool | None = None
    cpu_offload_gb: float = 0

    # Those of `_UNFENCED` have no bearing on the weights.
    enable_streaming_session: bool = Field(False, exclude=True)
    radix_cache_backend: str | None = Field(None, exclude=True)
    enable_mm_global_cache: bool = Field(False, exclude=True)

    # The rest are those of `_UNFIT`.
    pp_size: int = 1
    enable_dp_attention_local_control_broadcast: bool = False
    tokenizer_worker_num: int = 1
    disaggregation_mode: str = "null"
    enable_eplb: bool = False
    elastic_ep_backend: str | None = None
    hicache_storage_backend: str | None = None
    enable_lmcache: bool = False
    enable_flexkv: bool = False
    enable_unified_cache_external_linker: bool = False

    @property
    def replica_key(self) -> str:
        """A digest of the settings, which is equal for servers that hold a model alike."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @property
    def why_no_fence(self) -> str | None:
        """Why a `CacheFence` would not hold in this engine, or None if it would."""
        for name, effect in _UNFENCED.items():
            if getattr(self, name):
                return f"--{name.replace('_', '-')} {effect}"
        return None

    def examine(self) -> None:
        """Refuse an engine that cannot be updated."""
        for name, effect in _UNFIT.items():
            if getattr(self, name) != SglangSettings.model_fields[name].default:
                raise PydistError(f"--{name.replace('_', '-')} {effect}")
        if self.radix_cache_backend == "flexkv":
            raise PydistError(f"--radix-cache-backend flexkv {_OUTLIVES}")
