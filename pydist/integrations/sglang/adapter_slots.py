"""pydist's adapters in one SGLang worker. `serving/worker/adapter_receiver.py` has the terms.

SGLang's loader wants one rank for a whole adapter, and all the projections of a fused layer. So it
is traced on an adapter that is padded with zeros. Its slots are not released in a sleep.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.mem_pool import EMPTY_SLOT
from torch import Tensor

from pydist.core.errors import PydistError
from pydist.core.models.adapter import ADAPTER_PREFIX, AdaptedWeight
from pydist.core.models.spec import ModelSpec
from pydist.integrations.sglang import compat
from pydist.integrations.sglang.adapter_queue import lora_ref_for
from pydist.integrations.sglang.compat import SGLANG
from pydist.integrations.sglang.receiver import SglangReceiver
from pydist.serving.protocol.unused import block_of
from pydist.serving.worker import adapter_experts as experts
from pydist.serving.worker.adapter_experts import Factors
from pydist.serving.worker.adapter_receiver import WAY_OUT, SlotReceiver
from pydist.serving.worker.adapter_slot import Slot
from pydist.serving.worker.worker import Worker

_ADVICE = "name them in --lora-target-modules"
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
"""The projections that share a layer's buffers."""
_SINGLE_BUFFERS = (
    "embedding_A_buffer",
    "embedding_B_buffer",
    "lm_head_A_buffer",
    "lm_head_B_buffer",
    "new_embeddings_buffer",
)


class _ScaleOfOne:
    """A scale that leaves a tensor as it is. The tracer cannot follow even a product with 1."""

    def __rmul__(self, tensor: Tensor) -> Tensor:
        return tensor


def _buffers_of(pool: Any) -> dict[str, Tensor]:
    buffers = {}
    for kind in ("A_buffer", "B_buffer"):
        for module, layers in sorted(SGLANG.read(pool, kind).items()):
            for number, buffer in enumerate(layers):
                if buffer is not None:
                    buffers[f"layers.{number}.{module}.{kind}"] = buffer
    for kind in _SINGLE_BUFFERS:
        for module, buffer in SGLANG.read(pool, kind).items():
            buffers[f"{module}.{kind}"] = buffer
    return buffers


def _with_fused_partners(modules: dict[str, Factors], base: ModelSpec | None) -> None:
    """Add zeros for the projections that are not adapted, in a fused layer that is."""
    shapes = base.shapes if base else {}
    for path, factors in list(modules.items()):
        parent, _, projection = path.rpartition(".")
        for partner in next((group for group in _FUSED if projection in group), ()):
            shape = shapes.get(f"{parent}.{partner}.weight")
            if shape and f"{parent}.{partner}" not in modules:
                outputs, inputs = shape
                modules[f"{parent}.{partner}"] = factors.zeros(inputs, outputs)


class SglangSlot(Slot):
    """One adapter in an SGLang worker.

    Args:
        manager: The model runner's `LoRAManager`.
        name: The adapter's name.
        load_into_slot: The memory pool's own `load_lora_weight_to_buffer`.
    """

    def __init__(self, manager: Any, name: str, load_into_slot: Callable[..., None]) -> None:
        self._manager = manager
        self._pool = manager.memory_pool
        super().__init__(_buffers_of(self._pool))
        # With dp attention, SGLang serves only adapters that it never evicts.
        self.ref = lora_ref_for(name, is_pinned=manager.attn_dp_enabled)
        self._load_into_slot = load_into_slot
        self._traced_rank = 1

    def _stub(self, rank: int) -> Any:
        """An adapter of SGLang's with no weights. It serves a slot by this rank and scale."""
        manager = self._manager
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all"}
        return LoRAAdapter(
            self.ref.lora_id,
            LoRAConfig.from_dict(settings),
            manager.base_hf_config,
            manager.load_config,
            manager.lora_backend,
            base_model=manager.base_model,
        )

    def require_room(self, weights: Sequence[AdaptedWeight]) -> None:
        manager = self._manager
        widest = max(weights, key=lambda weight: weight.rank)
        if widest.rank > manager.max_lora_rank:
            raise PydistError(
                f"the adapter has rank {widest.rank} on {widest.weight}, and its --max-lora-rank "
                f"is {manager.max_lora_rank}; raise that, {WAY_OUT}"
            )
        if manager.experts_shared_outer_loras and experts.by_layer(weights):
            raise PydistError(
                "--experts-shared-outer-loras gives all its experts one factor, and the adapter "
                f"has one for each; start it without that, {WAY_OUT}"
            )
        needs_a_pin = self.ref.pinned and self.ref.lora_id not in manager.lora_refs
        if needs_a_pin and manager.num_pinned_loras >= manager.max_device_loras - 1:
            raise PydistError(f"it has no free slot; raise --max-device-loras, {WAY_OUT}")

    # Tracing

    def load(
        self,
        weights: Sequence[AdaptedWeight],
        tensors: Mapping[str, Tensor],
        base: ModelSpec | None,
    ) -> None:
        modules = {
            weight.weight.removesuffix(".weight"): Factors(tensors[weight.a], tensors[weight.b])
            for weight in weights
            if not experts.is_of_experts(weight)
        }
        _with_fused_partners(modules, base)
        rank = self._traced_rank = max(weight.rank for weight in weights)
        adapter = self._stub(rank)
        for number, layer_weights in experts.by_layer(weights).items():
            modules |= self._of_experts(adapter, number, layer_weights, tensors)

        stored = {}
        for path, factors in modules.items():
            a, b = factors.with_rank(rank)
            stored[f"{ADAPTER_PREFIX}{path}.lora_A.weight"] = a
            stored[f"{ADAPTER_PREFIX}{path}.lora_B.weight"] = b
        adapter.scaling = _ScaleOfOne()
        adapter.initialize_weights_from_tensors(stored)
        manager = self._manager
        layers = manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
        self._load_into_slot(self.ref.lora_id, 0, adapter, *layers)

    def _of_experts(
        self,
        adapter: Any,
        number: int,
        weights: Sequence[AdaptedWeight],
        tensors: Mapping[str, Tensor],
    ) -> dict[str, Factors]:
        """One layer's stacks of factors, by the paths at which SGLang looks for them."""
        is_gated = SGLANG.read(adapter, "_moe_is_gated_by_layer").get(number, True)
        count = self._pool._get_num_experts(self._manager.base_model)
        config = self._manager.base_hf_config
        stacks = experts.LayerOfExperts(weights, tensors, count, config, is_gated=is_gated)
        path = f"{block_of(weights[0].weight)}.mlp.experts"
        # SGLang fuses these two itself, and interleaves them if its kernel wants that.
        gate, up = stacks.apart()
        modules = {f"{path}.gate_proj": gate, f"{path}.down_proj": stacks.down}
        if is_gated:
            modules[f"{path}.up_proj"] = up
        return modules

    # Serving

    def _take_form(self) -> None:
        self._put_stub(self._traced_rank)

    def _put_stub(self, rank: int) -> None:
        manager = self._manager
        lora_id = self.ref.lora_id
        if lora_id not in manager.lora_refs:
            manager.num_pinned_loras += int(self.ref.pinned)
        manager.lora_refs[lora_id] = self.ref
        manager.loras[lora_id] = self._stub(rank)
        manager.configs[lora_id] = manager.loras[lora_id].config

    def _index(self) -> int | None:
        # With --enable-lora-overlap-loading, another stream may still be filling the slot.
        if loading := self._manager.pending_lora_load_events.get(self.ref.lora_id):
            loading.synchronize()
        index: int | None = self._pool.uid_to_buffer_id.get(self.ref.lora_id)
        return index

    def _register(self) -> None:
        if self.ref.lora_id not in self._manager.lora_refs:
            self._put_stub(self._traced_rank)
        if EMPTY_SLOT in self._pool.buffer_id_to_uid:
            self._manager.fetch_new_loras({self.ref.lora_id})

    def _activate(self, index: int) -> None:
        self._manager._notify_lora_slots_updated({index})


class SglangAdapters:
    """All of pydist's adapters in one worker. It wraps SGLang's way to fill a slot.

    Args:
        scheduler: SGLang's scheduler, which has a `LoRAManager`.
        base: The receiver of its base model.
        number: The worker's index among those that get the same commands.
    """

    def __init__(self, scheduler: Any, base: SglangReceiver, number: int) -> None:
        SGLANG.require(*compat.ADAPTERS_IN_WORKER)
        self._runner = scheduler.tp_worker.model_runner
        self._base = base
        self._number = number
        self._pool = self._runner.lora_manager.memory_pool
        # These two are by the adapter's id.
        self._slots: dict[str, SglangSlot] = {}
        self._workers: dict[str, Worker] = {}

        self._load_into_slot = self._pool.load_lora_weight_to_buffer
        self._pool.load_lora_weight_to_buffer = self._load

    def worker_for(self, name: str) -> Worker:
        lora_id = lora_ref_for(name).lora_id
        if lora_id not in self._workers:
            slot = SglangSlot(self._runner.lora_manager, name, self._load_into_slot)
            self._slots[lora_id] = slot
            receiver = SlotReceiver(slot, self._base, self._runner.model, _ADVICE)
            self._workers[lora_id] = Worker(receiver, self._number)
        return self._workers[lora_id]

    def forget(self, lora_id: str) -> None:
        if lora_id in self._workers:
            self._workers.pop(lora_id).leave()
            self._runner.lora_manager._unload_lora_adapter(self._slots.pop(lora_id).ref)

    def _load(self, lora_id: str | None, index: int, *more: Any) -> None:
        """Takes the place of the pool's way to fill a slot."""
        for slot in self._slots.values():
            slot.save()
        if lora_id not in self._slots:
            self._load_into_slot(lora_id, index, *more)
            return
        self._pool._clear_buffer_slot_for_base(index)
        self._slots[lora_id].install(index)
