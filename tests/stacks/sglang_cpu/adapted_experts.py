"""Plain torch for the Triton kernel of SGLang's experts with a LoRA.

SGLang's own pool holds the adapters, and this reads its buffers as that kernel does.
"""

import torch
from sglang.srt.lora.layers import FusedMoEWithLoRA
from torch.nn.functional import silu


def _weights(layer, lora, slot, expert):
    first, second = layer.w13_weight[expert], layer.w2_weight[expert]
    if slot < 0:
        return first, second
    # The gate and the up projection each have an A, and half of B's rows.
    all_a = lora.gate_up_lora_a_weights[slot, expert].chunk(2)
    all_b = lora.gate_up_lora_b_weights[slot, expert].chunk(2)
    first = first + torch.cat([b @ a for a, b in zip(all_a, all_b, strict=True)])
    down = lora.down_lora_b_weights[slot, expert] @ lora.down_lora_a_weights[slot, expert]
    return first, second + down


def forward(self, hidden_states, topk_output, lora, **_):
    layer = self.base_layer
    slots = lora.token_lora_mapping[: len(hidden_states), None]
    total = torch.zeros_like(hidden_states)
    for slot in slots.unique().tolist():
        for expert in range(len(layer.w13_weight)):
            token, choice = ((topk_output.topk_ids == expert) & (slots == slot)).nonzero().T
            first, second = _weights(layer, lora, slot, expert)
            gate, up = (hidden_states[token] @ first.T).chunk(2, -1)
            part = (silu(gate) * up) @ second.T * topk_output.topk_weights[token, choice, None]
            total.index_add_(0, token, part)
    return total


def install():
    FusedMoEWithLoRA._forward_with_lora = forward
