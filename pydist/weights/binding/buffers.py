"""Tells a model's buffers from its weights. A buffer may be infinite, or differ between ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.models.wrappers import unwrapped
from pydist.weights.binding.binding import Weights

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""The buffers of torch's normalisation layers."""


def buffer_names(weights: Weights | None, entries: Mapping[str, Any]) -> set[str]:
    """Those of `entries`, which are some of the model's, that are known to be buffers."""
    if isinstance(weights, nn.Module):
        buffers = {unwrapped(name) for name, _ in weights.named_buffers(remove_duplicate=False)}
    else:
        given = weights or {}
        has_parameters = any(isinstance(value, nn.Parameter) for value in given.values())
        buffers = {
            unwrapped(str(name))
            for name, value in given.items()
            if _is_buffer(str(name), value, has_parameters)
        }
    return {name for name in entries if unwrapped(str(name)) in buffers}


def _is_buffer(name: str, value: object, has_parameters: bool) -> bool:
    """An entry of a mapping. `state_dict()` detaches parameters, and then only names can tell."""
    if isinstance(value, nn.Parameter):
        return False
    is_counter = isinstance(value, Tensor) and value.dtype in (torch.int64, torch.bool)
    return has_parameters or is_counter or name.endswith(_STATISTICS)


def looks_like_a_mask(name: str, tensor: Tensor) -> bool:
    """For a tensor of a mapping: it is called a mask, or has only zeros and minus infinities."""
    if "mask" in name.rpartition(".")[2].lower():
        return True
    is_zero = tensor == 0
    return bool(is_zero.any() and (is_zero | tensor.isneginf()).all())
