"""Refuses weights with which an engine would answer nothing but NaN."""

import math
from itertools import compress

import torch
from torch import Tensor, nn

from pydist import _native
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.tensors.copying.launchers import FORMATS
from pydist.tensors.copying.memory import CPU, as_array
from pydist.tensors.weights.binding import Bound
from pydist.tensors.weights.expected import local_tensor

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _largest_on_cpu(tensor: Tensor) -> float:
    if tensor.is_contiguous() and (dtype := dtype_name(tensor.dtype)) in FORMATS:
        return _native.largest(as_array(tensor), dtype, torch.get_num_threads())
    return tensor.abs().amax().item()


def _largest(tensors: list[Tensor]) -> list[float]:
    """Each one's largest magnitude, or a NaN, in one pass over their bytes."""
    found: dict[int, float] = {}
    for device in {tensor.device for tensor in tensors}:
        its = {index: tensor for index, tensor in enumerate(tensors) if tensor.device == device}
        if device == CPU:
            sizes = list(map(_largest_on_cpu, its.values()))
        else:
            sizes = torch.stack(torch._foreach_norm([*its.values()], math.inf)).double().tolist()
        found |= zip(its, sizes, strict=True)
    return [found[index] for index in range(len(tensors))]


@torch.no_grad()
def require_finite(source: Bound, *, as_float16: bool) -> None:
    """An infinity may stand in a mask or a bound: a single number, or a module's buffer."""
    limit = 65520.0 if as_float16 else math.inf
    named = {n: x for n, x in source.found.items() if x.dtype in _CHECKED and x.numel()}
    faults: dict[str, list[str]] = {}
    for (name, tensor), largest in zip(named.items(), _largest([*named.values()]), strict=True):
        if math.isnan(largest):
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
