"""Refuses weights with which an engine would answer nothing but NaN."""

import math
from itertools import compress

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError, some
from pydist.tensors.weights.binding import Bound
from pydist.tensors.weights.expected import local_tensor

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _largest(tensor: Tensor) -> float:
    low, high = tensor.aminmax()
    return torch.maximum(-low, high).item()


def _suspects(tensors: list[Tensor], limit: float) -> list[int]:
    """One pass over their bytes. A sum is the CPU's fastest, and keeps a NaN and an infinity."""
    found = []
    for device in {tensor.device for tensor in tensors}:
        indices = [index for index, tensor in enumerate(tensors) if tensor.device == device]
        its = [tensors[index] for index in indices]
        is_summed = device.type == "cpu" and limit == math.inf
        sizes = map(Tensor.sum, its) if is_summed else torch._foreach_norm(its, math.inf)
        is_fine = torch.stack(list(sizes)).double().abs() < limit
        found += [index for index, fine in zip(indices, is_fine.tolist(), strict=True) if not fine]
    return sorted(found)


@torch.no_grad()
def require_finite(source: Bound, *, as_float16: bool) -> None:
    """An infinity may stand in a mask or a bound: a single number, or a module's buffer."""
    limit = 65520.0 if as_float16 else math.inf
    named = [(n, x) for n, x in source.found.items() if x.dtype in _CHECKED and x.numel()]
    faults: dict[str, list[str]] = {}
    for name, tensor in (named[index] for index in _suspects([x for _, x in named], limit)):
        if math.isnan(largest := _largest(tensor)):
            faults.setdefault("a NaN", []).append(name)
        elif largest >= limit and tensor.numel() > 1 and not _is_buffer(source, name):
            what = "an infinity" if largest == math.inf else "a value too large for float16"
            faults.setdefault(what, []).append(name)
    for what, names in faults.items():
        raise PydistError(f"{some(names)} has {what}, so no engine was updated")


def _is_buffer(source: Bound, name: str) -> bool:
    is_parameter = [isinstance(given, nn.Parameter) for given in source.given]
    addresses = (local_tensor(x).data_ptr() for x in compress(source.given, is_parameter))
    return any(is_parameter) and source.found[name].data_ptr() not in addresses
