"""Objects as byte tensors. Unpickling runs code, so these are for trusted peers only."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from pydist.copy.memory import as_array
from pydist.core.errors import PydistError

_PREFIX_BYTES = 8


class _HostPickler(pickle.Pickler):
    """A pickled GPU tensor would come back on the sender's GPU, and a view with all its storage."""

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, Tensor) or obj.is_meta:
            return NotImplemented
        plain = type(obj) in (Tensor, torch.nn.Parameter) and obj.layout == torch.strided
        if obj.is_cpu and not (plain and obj.untyped_storage().nbytes() > obj.nbytes):
            return NotImplemented
        copy = obj.detach().to("cpu", copy=True).requires_grad_(obj.requires_grad)
        if isinstance(obj, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, obj.requires_grad)
        return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def object_to_tensor(obj: object) -> Tensor:
    """An object as a uint8 CPU tensor: its pickle's length, then the pickle.

    Args:
        obj: Anything that pickles. Tensors in it move to the CPU.

    Example:
        >>> pydist.object_to_tensor("text").dtype
        torch.uint8
    """
    stream = io.BytesIO()
    stream.seek(_PREFIX_BYTES)
    _HostPickler(stream, pickle.HIGHEST_PROTOCOL).dump(obj)
    data = stream.getbuffer()
    data[:_PREFIX_BYTES] = (len(data) - _PREFIX_BYTES).to_bytes(_PREFIX_BYTES, "little")
    return torch.frombuffer(data, dtype=torch.uint8)


def announced_bytes(tensor: Tensor) -> int:
    """The size of the whole tensor that `object_to_tensor` made, given at least its start."""
    return _PREFIX_BYTES + int.from_bytes(as_array(tensor)[:_PREFIX_BYTES].data, "little")


def tensor_to_object(tensor: Tensor) -> Any:
    """The inverse of `object_to_tensor`. Unpickling runs code, so this trusts the tensor's maker.

    Args:
        tensor: Flat uint8. Trailing padding is ignored.

    Raises:
        PydistError: It is truncated, or holds no pickle.

    Example:
        >>> pydist.tensor_to_object(pydist.object_to_tensor([1, "a"]))
        [1, 'a']
    """
    if tensor.dtype != torch.uint8 or tensor.ndim != 1:
        raise PydistError(f"expected a flat uint8 tensor, not {tensor.dtype}{list(tensor.shape)}")
    tensor = tensor.cpu().contiguous()
    if (size := announced_bytes(tensor)) > len(tensor):
        raise PydistError(f"the tensor is truncated: it has {len(tensor)} of {size} bytes")
    try:
        return pickle.loads(as_array(tensor)[_PREFIX_BYTES:size].data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise PydistError(f"the tensor holds no pickle: {error}") from error
