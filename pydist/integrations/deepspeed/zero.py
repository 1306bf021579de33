"""Recognises the empty tensors that ZeRO stage 3 leaves in place of a model's parameters."""

from collections.abc import Mapping

from torch import Tensor

from pydist.integrations.deepspeed.compat import FULL_NUMEL


def zero_3_placeholders(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors whose values ZeRO-3 keeps elsewhere."""
    return [name for name, tensor in tensors.items() if _is_placeholder(name, tensor)]


def _is_placeholder(name: str, tensor: Tensor) -> bool:
    attributes = vars(tensor)
    if FULL_NUMEL in attributes:
        return bool(attributes[FULL_NUMEL] != tensor.numel())
    # state_dict() detaches a parameter from DeepSpeed's attributes, and leaves only its shape.
    # The shape also gives a partitioned model away if DeepSpeed ever renames the attribute.
    return name.rpartition(".")[2] == "weight" and tensor.shape == (0,)
