"""torch's kernels cannot run on the simulated card, so its CUDA operators become the CPU's.

Each waits for its device's current stream and no other, and then works on the same bytes.
Importing this installs them, and has pydist load kernels that were built for the host.
"""

import resource
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from pydist.copy import compiler
from tests import card

_state = card.state()  # This fails at once if the card was not preloaded.
_LAUNCH_NOTHING = {
    *("empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to", "copy_"),
    *("as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "_efficientzerotensor"),
    *("view_as_real", "view_as_complex", "_local_scalar_dense", "is_pinned", "_pin_memory"),
}


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage, cpu = value.untyped_storage(), torch.device("cpu")
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    place = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device=cpu).set_(same, *place)


def _simulated(operator):
    may_mix = "copy" in operator.name() or "index" in operator.name()
    outs = [argument.name for argument in operator._schema.arguments if argument.is_out]

    def run(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not may_mix and len({x.device for x in tensors if x.ndim}) > 1:
            raise RuntimeError(f"{operator} expects all tensors to be on the same device")
        devices = [x.device for x in tensors if x.is_cuda]
        devices += [x for x in leaves if isinstance(x, torch.device)]
        for device in set(devices):
            torch.cuda.current_stream(device).synchronize()
            # A card would launch a kernel here, and wait only to learn the size of a result.
            _state.host_waits -= "nonzero" not in operator.name()
            _state.launches += 1
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        unsized = [x for x in outs if isinstance(kwargs[x], torch.Tensor) and not kwargs[x].numel()]
        host_kwargs |= {x: torch.empty(0, dtype=kwargs[x].dtype, device="cpu") for x in unsized}
        result = operator(*host_args, **host_kwargs)
        for name in unsized:
            _on_host(kwargs[name].resize_(host_kwargs[name].shape)).copy_(host_kwargs[name])
        given = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), leaves, strict=True))

        def on_card(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in given:
                return given[id(value)]
            _on_host(made := torch.empty_like(value, device=devices[0])).copy_(value)
            return made

        return tree_map(on_card, result)

    return run


_memcpy = torch.library.get_kernel("aten::copy_", "CUDA")
_converting_copy = _simulated(torch.ops.aten.copy_.default)


def _copy(keys, dst, src, non_blocking=False):
    is_alike = (dst.dtype, dst.shape) == (src.dtype, src.shape)
    if is_alike and dst.is_contiguous() and src.is_contiguous():
        return _memcpy.call_boxed(keys, dst, src, non_blocking)
    _state.bytes_to_card += dst.nbytes * src.is_cpu
    _state.bytes_to_host += dst.nbytes * dst.is_cpu
    return _converting_copy(dst, src)


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    _library.impl("copy_", _copy, "CUDA", with_keyset=True, allow_override=True)
    for full in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        name, _, overload = (short := full.removeprefix("aten::")).partition(".")
        if short != full and name not in _LAUNCH_NOTHING:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _library.impl(short, _simulated(operator), "CUDA", allow_override=True)

torch.cuda._sleep = lambda cycles: None  # Every stream is as late as can be already.
compiler.build = lambda architectures: card.kernels()
# Each allocation is a file.
resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
