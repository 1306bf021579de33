"""pydist's adapters in one vLLM worker. `serving/worker/adapter_receiver.py` has the terms.

vLLM keeps adapters in two caches, on the host and in the slots, and evicts the oldest of each. To
vLLM, one of pydist's is like any other, except that loading it gives a stub.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper

from pydist.core.errors import PydistError
from pydist.core.models.adapter import AdaptedWeight
from pydist.core.models.spec import ModelSpec
from pydist.integrations.vllm import compat
from pydist.integrations.vllm.adapter_names import lora_id_of, lora_request_for
from pydist.integrations.vllm.compat import VLLM
from pydist.integrations.vllm.receiver import VllmReceiver
from pydist.serving.protocol.unused import block_of
from pydist.serving.worker import adapter_experts as experts
from pydist.serving.worker.adapter_receiver import WAY_OUT, SlotReceiver
from pydist.serving.worker.adapter_slot import Slot
from pydist.serving.worker.module import restored
from pydist.serving.worker.worker import Worker

_ADVICE = (
    "see that --lora-target-modules leaves none of them out, and that the engine has "
    "--enable-lora-embedding-modules for an embedding or a head, and "
    "--enable-tower-connector-lora for a vision tower"
)
_DENSE_BUFFERS = ("lora_a_stacked", "lora_b_stacked")
_EXPERTS_BUFFERS = (
    "w13_lora_a_stacked",
    "w13_lora_b_stacked",
    "w2_lora_a_stacked",
    "w2_lora_b_stacked",
    "adapter_enabled",
)


def _buffers_of(layers: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """All that the layers' `set_lora` writes. A fused layer has a buffer for each projection."""
    for name, layer in layers.items():
        for key in _EXPERTS_BUFFERS if isinstance(layer, FusedMoEWithLoRA) else _DENSE_BUFFERS:
            value = VLLM.read(layer, key)
            for number, buffer in enumerate([value] if isinstance(value, Tensor) else value):
                yield f"{name}.{key}.{number}", buffer


def _embedding_scale(layer: Any) -> Any:
    """What an embedding multiplies its rows by, and so its LoRA too. Most layers have None."""
    return getattr(layer.base_layer, "embed_scale", None)


class VllmSlot(Slot):
    """One adapter in a vLLM worker. `loras` is the model runner's `lora_manager`."""

    def __init__(self, loras: Any, name: str, config: Any) -> None:
        self._loras = loras
        self._manager = loras._adapter_manager
        super().__init__(dict(_buffers_of(self._manager.modules)))
        self._config = config
        self._request = lora_request_for(name)
        self._traced_layers: list[Any] = []
        """The layers that the last trace has put factors into."""
        self._expert_layers: list[Any] = []
        self._scaled_layers: list[Any] = []
        """These two are of the adapter that is served."""

    def require_room(self, weights: Sequence[AdaptedWeight]) -> None:
        settings = self._config.lora_config
        expert_limit = getattr(settings, "max_expert_lora_rank", None)
        for weight in sorted(weights, key=lambda weight: -weight.rank):
            limit, flag = settings.max_lora_rank, "--max-lora-rank"
            if expert_limit and experts.is_of_experts(weight):
                limit, flag = expert_limit, "--max-expert-lora-rank"
            if weight.rank > limit:
                raise PydistError(
                    f"the adapter has rank {weight.rank} on {weight.weight}, and its {flag} is "
                    f"{limit}; raise that, {WAY_OUT}"
                )
        if getattr(settings, "enable_moe_shared_loras", False) and experts.by_layer(weights):
            raise PydistError(
                "--enable-moe-shared-loras gives all its experts one factor, and the adapter has "
                f"one for each; start it without that, {WAY_OUT}"
            )
        pinned = self._manager._active_adapters.pinned_items - {self._request.lora_int_id}
        if len(pinned) >= settings.max_loras:
            raise PydistError(
                f"it has no free slot, since all {settings.max_loras} have pinned adapters; raise "
                f"--max-loras, {WAY_OUT}"
            )

    # Tracing

    def load(
        self,
        weights: Sequence[AdaptedWeight],
        tensors: Mapping[str, Tensor],
        base: ModelSpec | None,
    ) -> None:
        self._traced_layers = []
        dense = [weight for weight in weights if not experts.is_of_experts(weight)]
        if dense:
            names = (name for weight in dense for name in (weight.a, weight.b))
            self._load_dense({name: tensors[name] for name in names})
        weights_by_layer = experts.by_layer(weights)
        for name, layer in self._manager.modules.items():
            if isinstance(layer, FusedMoEWithLoRA):
                number = int(block_of(name).rpartition(".")[2])
                if number in weights_by_layer:
                    self._load_experts(layer, weights_by_layer[number], tensors)

    def _load_dense(self, tensors: dict[str, Tensor]) -> None:
        """vLLM's own steps, from a file's tensors to the slot."""
        manager = self._manager
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        if hasattr(mapper, "get_rename_mapper"):
            mapper = manager.model.hf_to_vllm_mapper.get_rename_mapper()
        # The scale is alpha over r. The layers take each factor's rank from its shape.
        at_scale_one = PEFTHelper(r=1, lora_alpha=1, target_modules=[])
        lora = LoRAModel.from_lora_tensors(
            1, tensors, at_scale_one, device="meta", weights_mapper=mapper
        )
        manager._create_merged_loras_inplace(lora)

        for name, layer in manager.modules.items():
            factors = manager._get_lora_layer_weights(lora, name)
            if not factors or isinstance(layer, FusedMoEWithLoRA):
                continue
            self._refuse_bypassed(name, layer)
            # `_activate` applies an embedding's scale.
            with restored([vars(layer.base_layer)]):
                vars(layer.base_layer)["embed_scale"] = None
                layer.set_lora(0, factors.lora_a, factors.lora_b)
            self._traced_layers.append(layer)

    def _refuse_bypassed(self, name: str, layer: Any) -> None:
        """Refuse a layer that has a buffer, and whose weight the engine uses without the layer."""
        is_absorbed = name.endswith(".kv_b_proj") and self._config.model_config.use_mla
        if is_absorbed and not type(layer).__name__.startswith("MLAKVBProj"):
            raise PydistError(f"this vLLM generates without a LoRA on {name}")

    def _load_experts(
        self, layer: Any, weights: Sequence[AdaptedWeight], tensors: Mapping[str, Tensor]
    ) -> None:
        stacks = experts.LayerOfExperts(
            weights,
            tensors,
            layer.global_num_experts,
            self._config.model_config.hf_text_config,
            is_gated=layer.moe_config.is_act_and_mul,
        )
        if not isinstance(layer, FusedMoE3DWithLoRA):
            gate, up = stacks.apart()
            projections = [gate, stacks.down, up]
        elif fused := stacks.fused:
            projections = [fused, stacks.down]
        else:
            raise PydistError(
                "it has one A for its experts' gate and up projections, and the adapter has two; "
                "start it with --enable-mixed-moe-lora-format"
            )
        first = layer.ep_rank * layer.local_num_experts
        own = slice(first, first + layer.local_num_experts)
        layer.set_lora(0, [a[own] for a, _ in projections], [b[own] for _, b in projections])
        self._traced_layers.append(layer)

    @property
    def _changes_values(self) -> bool:
        return any(_embedding_scale(layer) is not None for layer in self._traced_layers)

    # Serving

    def _take_form(self) -> None:
        layers = self._traced_layers
        self._expert_layers = [layer for layer in layers if isinstance(layer, FusedMoEWithLoRA)]
        self._scaled_layers = [layer for layer in layers if _embedding_scale(layer) is not None]

    def _index(self) -> int | None:
        ids: list[int | None] = self._manager.lora_index_to_id
        return ids.index(self._request.lora_int_id) if self._request.lora_int_id in ids else None

    def _register(self) -> None:
        manager = self._manager
        is_known = self._request.lora_int_id in manager.list_adapters()
        if None in manager.lora_index_to_id and (is_known or len(manager) < manager.capacity):
            with torch.inference_mode():
                self._loras.add_adapter(self._request)

    def _activate(self, index: int) -> None:
        for layer in self._expert_layers:
            layer.adapter_enabled[index] = 1
        for layer in self._scaled_layers:
            layer.lora_b_stacked[index].mul_(_embedding_scale(layer))


class VllmAdapters:
    """All of pydist's adapters in one worker. It wraps vLLM's ways to load one, and its sleep."""

    def __init__(self, vllm_worker: Any, number: int) -> None:
        self._number = number
        VLLM.require(*compat.ADAPTERS_IN_WORKER)
        self._config = vllm_worker.vllm_config
        self._model = vllm_worker.weight_transfer_engine.model
        self._base = VllmReceiver(self._model, self._config, vllm_worker.device)
        self._loras = vllm_worker.model_runner.lora_manager
        self._manager = self._loras._adapter_manager
        self._slots: dict[int, VllmSlot] = {}
        self._workers: dict[int, Worker] = {}
        """These two are by the adapter's id."""

        self._loras._load_adapter = partial(self._load, self._loras._load_adapter)
        self._manager.activate_adapter = partial(self._activate, self._manager.activate_adapter)
        vllm_worker.sleep = partial(self._sleep, vllm_worker.sleep)

    def worker_for(self, name: str) -> Worker:
        lora_id = lora_id_of(name)
        if lora_id not in self._workers:
            slot = self._slots[lora_id] = VllmSlot(self._loras, name, self._config)
            receiver = SlotReceiver(slot, self._base, self._model, _ADVICE)
            self._workers[lora_id] = Worker(receiver, self._number)
        return self._workers[lora_id]

    def forget(self, name: str) -> None:
        lora_id = lora_id_of(name)
        if lora_id in self._workers:
            self._workers.pop(lora_id).leave()
            del self._slots[lora_id]
            self._loras.remove_adapter(lora_id)

    def _load(self, load: Callable[[Any], LoRAModel], request: Any) -> LoRAModel:
        """Give vLLM a stub in place of a file. It needs one module, which no model has."""
        if request.lora_int_id not in self._slots:
            return load(request)
        factor = torch.zeros(1, 1, device="cpu")
        module = LoRALayerWeights("pydist", 1, 1, factor, factor)
        return LoRAModel(request.lora_int_id, 1, {"pydist": module})

    def _activate(self, activate: Callable[[int], bool], lora_id: int) -> bool:
        """vLLM calls this for each adapter of each step, and loads those that have no slot."""
        ids = self._manager.lora_index_to_id
        if lora_id in ids:
            return activate(lora_id)
        for slot in self._slots.values():
            slot.save()
        is_new = activate(lora_id)
        if lora_id in self._slots:
            self._slots[lora_id].install(self._manager.lora_index_to_id.index(lora_id))
        # vLLM 0.24 finds a batch's slots anew only if the batch has changed.
        self._manager._last_mapping = None
        return is_new

    def _sleep(self, sleep: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A sleep may discard the slots, so each adapter is loaded again when it is next needed."""
        for lora_id, slot in self._slots.items():
            slot.save()
            self._manager.deactivate_adapter(lora_id)
        return sleep(*arguments, **options)


def adapters_of(vllm_worker: Any, number: int) -> VllmAdapters:
    """A worker's adapters. `number` is its index among those that get the same commands."""
    if not hasattr(vllm_worker, "pydist_adapters"):
        vllm_worker.pydist_adapters = VllmAdapters(vllm_worker, number)
    adapters: VllmAdapters = vllm_worker.pydist_adapters
    return adapters


def forget_in_worker(vllm_worker: Any, name: str) -> None:
    """Free an adapter's memory. The core has every worker run this."""
    if hasattr(vllm_worker, "pydist_adapters"):
        vllm_worker.pydist_adapters.forget(name)
