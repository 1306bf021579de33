"""Lets SGLang's plain mixture of experts run with expert parallelism, as its kernels do."""

from sglang.srt.layers.moe import fused_moe_native

_forward = fused_moe_native.moe_forward_native


def forward(layer, x, routing, config):
    """Another worker's expert has the number -1, and adds nothing here."""
    weights, experts, _ = routing
    if (experts >= 0).all():
        return _forward(layer, x, routing, config)
    # A token may not choose one expert twice, so each choice becomes a token of its own.
    choices = (weights * (experts >= 0)).reshape(-1, 1), experts.clamp(min=0).reshape(-1, 1), None
    outputs = _forward(layer, x.repeat_interleave(experts.shape[1], 0), choices, config)
    return outputs.unflatten(0, experts.shape).sum(1)


def install():
    fused_moe_native.moe_forward_native = forward
