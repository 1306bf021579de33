"""Tensors as raw bytes. Every address that the copy engines see is taken and checked here."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist import _native
from pydist.core import dtypes
from pydist.core.errors import PydistError
from pydist.core.intervals import Ints
from pydist.core.views import Views, groups, restride, widen

DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in dtypes.NAMES)
"""By dtype code."""
STREAM_BYTES = 16 << 20
"""A destination this large will not stay in the cache, and is faster written past it."""


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's first byte to just past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size()


def has_storage(tensor: Tensor) -> bool:
    """False on meta, and once a storage has been resized to nothing, as offloading does."""
    end = int(tensor.storage_offset()) * tensor.element_size() + span_bytes(tensor)
    return not tensor.is_meta and (not tensor.numel() or end <= tensor.untyped_storage().nbytes())


def check_plain(tensor: object, name: str) -> Tensor:
    """Refuse anything whose values are not simply the bytes at its address."""
    if not isinstance(tensor, Tensor):
        raise PydistError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise PydistError(f"{name} is a {type(tensor).__name__}, which has no plain storage")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise PydistError(f"{name} is sparse, nested or quantised; it must be a dense tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise PydistError(f"{name} is a lazy view; call resolve_conj() or resolve_neg() first")
    if tensor.is_meta:
        raise PydistError(f"{name} is on meta; give it storage with pydist.nn.materialize_meta")
    if not has_storage(tensor):
        raise PydistError(f"the storage of {name} has been freed; load or allocate it first")
    return tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view of a tensor's span."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    size = span_bytes(tensor)
    return view.set_(tensor.untyped_storage(), offset, (size,), (1,)) if size else view


class _Span:
    def __init__(self, tensor: Tensor) -> None:
        self.owner = tensor
        self.__array_interface__: dict[str, Any] = {
            "data": (tensor.data_ptr(), False),
            "shape": (span_bytes(tensor),),
            "typestr": "|u1",
            "version": 3,
        }


_NOTHING = np.empty(0, np.uint8)


def as_array(tensor: Tensor) -> NDArray[np.uint8]:
    """A CPU tensor's span. `Tensor.numpy()` would bar its storage from ever being resized."""
    return np.asarray(_Span(tensor)) if tensor.is_cpu and tensor.numel() else _NOTHING


class Memory:
    """Checked tensors as numbered buffers. Valid while none of them is given other storage."""

    def __init__(self, tensors: Sequence[Tensor], *, is_staging: bool = False) -> None:
        self._is_staging = is_staging
        self.tensors = tuple(tensors)
        self.devices = tuple(tensor.device for tensor in tensors)
        self.strided = {i: t.stride() for i, t in enumerate(tensors) if not t.is_contiguous()}
        self._bytes: dict[int, Tensor] = {}
        self._addresses: dict[torch.device, Tensor] = {}

    @property
    def signature(self) -> object:
        """All that a compiled copy depends on. Addresses are no part of it."""
        return self.devices, self.strided

    @cached_property
    def sizes_bytes(self) -> list[int]:
        return [span_bytes(tensor) for tensor in self.tensors]

    @cached_property
    def is_streamed(self) -> bool:
        """Whether writes should pass the cache. Staging is read again at once, so never."""
        return not self._is_staging and sum(self.sizes_bytes) >= STREAM_BYTES

    @cached_property
    def on_host(self) -> _native.Buffers:
        return _native.Buffers([as_array(tensor) for tensor in self.tensors])

    @cached_property
    def device_numbers(self) -> tuple[list[torch.device], Ints]:
        """The distinct devices, and each buffer's position among them."""
        distinct = list(dict.fromkeys(self.devices))
        return distinct, np.array([distinct.index(device) for device in self.devices], np.int64)

    def bytes(self, index: int) -> Tensor:
        if index not in self._bytes:
            self._bytes[index] = as_bytes(self.tensors[index])
        return self._bytes[index]

    def addresses(self, device: torch.device) -> Tensor:
        """Every buffer's address, sent to a CUDA device without waiting for it."""
        if device not in self._addresses:
            table = torch.tensor([tensor.data_ptr() for tensor in self.tensors], device="cpu")
            self._addresses[device] = table.pin_memory().to(device, non_blocking=True)
        return self._addresses[device]

    def locate(self, views: Views, others: Views) -> tuple[Views, Views]:
        """Apply the tensors' real strides to `views`, and cut `others` to match."""
        if not self.strided or not len(views):
            return views, others
        pairs = []
        strided = np.where(np.isin(views.buffer, list(self.strided)), views.buffer, -1)
        for buffer, index in groups(strided):
            pair = views[index], others[index]
            if buffer >= 0:
                tensor = self.tensors[buffer]
                strides = [step * tensor.element_size() for step in tensor.stride()]
                pair = restride(*pair, tensor.shape, strides)
            pairs.append(pair)
        return Views.join(pair[0] for pair in pairs), Views.join(pair[1] for pair in pairs)


def _share_a_byte(*tensors: Tensor) -> bool:
    ndim, base = max(t.ndim for t in tensors) + 1, min(t.data_ptr() for t in tensors)
    rows = []
    for tensor in tensors:
        size = tensor.element_size()
        shape, strides = (*tensor.shape, size), (*(step * size for step in tensor.stride()), 1)
        rows.append([0, tensor.data_ptr() - base, *widen(shape, ndim, 1), *widen(strides, ndim, 0)])
    return _native.first_fault(np.array(rows, np.int64), None) is not None


def _may_repeat(tensor: Tensor) -> bool:
    """False where each dim steps clear over the smaller ones, as slices and transposes do."""
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def check_apart(written: Sequence[tuple[str, Tensor]], read: Sequence[tuple[str, Tensor]]) -> None:
    """Refuse a written byte that is also read, or written twice. Each tensor comes with a name."""
    named = [*written, *read]
    for name, tensor in written:
        if not tensor.is_contiguous() and _may_repeat(tensor) and _share_a_byte(tensor):
            raise PydistError(f"{name} overlaps itself in memory, as an expanded tensor does")
    spans = sorted((t.data_ptr(), span_bytes(t), i) for i, (_, t) in enumerate(named) if t.numel())
    open_spans: list[tuple[int, int]] = []
    for begin, size, index in spans:
        open_spans = [span for span in open_spans if span[0] > begin]
        for _, other in open_spans:
            (first, a), (second, b) = named[min(index, other)], named[max(index, other)]
            if min(index, other) < len(written) and a.device == b.device and _share_a_byte(a, b):
                raise PydistError(f"{first} and {second} overlap in memory; give one its own")
        open_spans.append((begin + size, index))
