"""A worker whose experts take a LoRA. Plain torch stands in for the Triton kernel.

vLLM's own layers hold the adapters, and this reads their buffers as that kernel does.
"""

import copy

import torch
from torch.nn.functional import silu

from tests.engines.cpu_platform.adapted import Worker

# isort: split
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

__all__ = ["Worker"]


class AdaptedExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
        here = options["expert_map"]
        chosen = topk_ids if here is None else here[topk_ids]
        slots = self._lora_context.punica_wrapper.token_lora_indices[: len(chosen)]
        total = torch.zeros_like(hidden_states)
        for slot in slots.unique().tolist():
            for expert in range(len(w1)):
                token, choice = ((chosen == expert) & (slots[:, None] == slot)).nonzero().T
                first, second = self._weights(slot, expert, w1[expert], w2[expert])
                gate, up = (hidden_states[token] @ first.T).chunk(2, -1)
                part = (silu(gate) * up) @ second.T * topk_weights[token, choice, None]
                total.index_add_(0, token, part)
        output.copy_(total)

    def _weights(self, slot, expert, first, second):
        lora = self._lora_context
        if slot < 0 or not lora.adapter_enabled[slot]:
            return first, second

        def change(all_a, all_b):
            pairs = zip(all_a, all_b, strict=True)
            return torch.cat([b[slot, expert] @ a[slot, expert] for a, b in pairs])

        first = first + change(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked)
        return first, second + change(lora.w2_lora_a_stacked, lora.w2_lora_b_stacked)


def select_backend(moe_config, select=method.select_unquantized_moe_backend):
    without_lora = copy.copy(moe_config)
    without_lora.is_lora_enabled = False
    backend, _ = select(without_lora)
    return backend, AdaptedExperts


method.select_unquantized_moe_backend = select_backend
