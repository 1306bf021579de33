"""Tensors as raw bytes. Every address that the copy engines see is taken and checked here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from pydist import _native
from pydist.core import dtypes
from pydist.core.errors import PydistError
from pydist.core.geometry.series import Members, buffers_spanned, one_by_one
from pydist.core.geometry.views import Ints, Views, groups, restride, widen

T = TypeVar("T", np.uintp, np.int64)

_NO_MEMBERS = Members.join()


class _Span:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def array_at(address: int, nbytes: int, owner: object = None) -> NDArray[np.uint8]:
    return np.asarray(_Span(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


@lru_cache(maxsize=8)
def _host_buffers(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> _native.Buffers:
    """Owns nothing, so it is right for any live tensors that have exactly these spans."""
    return _native.Buffers(list(map(array_at, addresses, sizes)))


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Spans:
    devices: tuple[torch.device, ...]
    addresses: tuple[int, ...]
    sizes_bytes: tuple[int, ...]
    strided: Mapping[int, Strided]
    """The buffers that are not contiguous."""

    @property
    def members(self) -> Members:
        """More buffers, which are numbered after these. The arrays below have them too."""
        return _NO_MEMBERS

    @cached_property
    def begins(self) -> NDArray[np.uintp]:
        return np.array(self.addresses, np.uintp)

    @cached_property
    def sizes(self) -> NDArray[np.uintp]:
        return np.array(self.sizes_bytes, np.uintp)

    @cached_property
    def device_numbers(self) -> tuple[list[torch.device], Ints]:
        """The distinct devices, and each buffer's position among them."""
        distinct = list(dict.fromkeys(self.devices))
        return distinct, np.array(list(map(distinct.index, self.devices)), np.int64)

    @cached_property
    def on_host(self) -> _native.Buffers:
        """The CPU's buffers. The others appear as empty."""
        devices, numbers = self.device_numbers
        is_here = np.array([device == CPU for device in devices], bool)[numbers]
        return _host_buffers(self.addresses, tuple((self.sizes * is_here).tolist()))

    @cached_property
    def is_strided(self) -> NDArray[np.bool_]:
        own = np.zeros(len(self.devices), bool)
        own[list(self.strided)] = True
        return np.append(own, own[self.members.buffer])


class Joined(Spans):
    """So many of the first buffers of each part, and then members. It is cheap to make."""

    def __init__(self, parts: Sequence[tuple[Spans, int]], members: Members) -> None:
        devices, addresses, sizes = list[torch.device](), list[int](), list[int]()
        strided: dict[int, Strided] = {}
        for part, count in parts:
            strided |= {len(sizes) + i: x for i, x in part.strided.items() if i < count}
            devices += part.devices[:count]
            addresses += part.addresses[:count]
            sizes += part.sizes_bytes[:count]
        super().__init__(tuple(devices), tuple(addresses), tuple(sizes), strided)
        self._parts, self._members = parts, members

    @property
    def members(self) -> Members:
        return self._members

    def _with_members(self, arrays: Sequence[NDArray[T]], step: int) -> NDArray[T]:
        """`step` is what a byte of a member's offset adds."""
        own = np.concatenate([x[:count] for x, (_, count) in zip(arrays, self._parts, strict=True)])
        more = own[self.members.buffer].astype(np.int64) + step * self.members.offset
        return np.append(own, np.maximum(more, 0).astype(own.dtype))

    @cached_property
    def begins(self) -> NDArray[np.uintp]:
        return self._with_members([part.begins for part, _ in self._parts], 1)

    @cached_property
    def sizes(self) -> NDArray[np.uintp]:
        return self._with_members([part.sizes for part, _ in self._parts], -1)

    @cached_property
    def device_numbers(self) -> tuple[list[torch.device], Ints]:
        each = [part.device_numbers for part, _ in self._parts]
        distinct = list(dict.fromkeys(device for devices, _ in each for device in devices))
        numbers = [np.array([*map(distinct.index, its)], np.int64)[on] for its, on in each]
        return distinct, self._with_members(numbers, 0)

    @cached_property
    def on_host(self) -> _native.Buffers:
        parts = [(part.on_host, count) for part, count in self._parts]
        return _native.Buffers.joined(parts, np.ascontiguousarray(self.members.rows[:, :2]))


DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in dtypes.NAMES)
"""By dtype code."""
CPU = torch.device("cpu")
STREAM_BYTES = 16 << 20
"""A destination this large will not stay in the cache, and is faster written past it."""


_Label: TypeAlias = Callable[[int], str]


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's first byte to just past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size()


def has_storage(tensor: Tensor) -> bool:
    """False on meta, and once a storage has been resized to nothing, as offloading does."""
    span = span_bytes(tensor)
    end = span and span + tensor.storage_offset() * tensor.itemsize
    return not tensor.is_meta and bool(end <= tensor.untyped_storage().nbytes())


def identity(tensor: Tensor) -> object:
    """Equal for tensors that are the same elements or, where they have none, the same object."""
    if not tensor.numel() or not has_storage(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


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
    if not has_storage(tensor):
        if tensor.is_meta:
            raise PydistError(f"{name} is on meta; give it storage with materialize_meta")
        raise PydistError(
            f"the storage of {name} has been freed, or is too small for it; "
            "load or allocate it first, or pass the module"
        )
    return tensor


def _bytes_in(storage: UntypedStorage, offset: int, size: int) -> Tensor:
    view = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return view.set_(storage, offset, (size,), (1,)) if size else view


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view of a tensor's span."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return _bytes_in(tensor.untyped_storage(), offset, span_bytes(tensor))


def as_array(tensor: Tensor) -> NDArray[np.uint8]:
    """A CPU tensor's span. `Tensor.numpy()` would bar its storage from ever being resized."""
    return array_at(tensor.data_ptr(), span_bytes(tensor) * tensor.is_cpu, tensor)


def spans_of(tensors: Sequence[Tensor]) -> Spans:
    strided = {
        index: Strided(tuple(t.shape), tuple(step * t.itemsize for step in t.stride()))
        for index, t in enumerate(tensors)
        if not t.is_contiguous()
    }
    sizes = [tensor.nbytes for tensor in tensors]
    for index in strided:
        sizes[index] = span_bytes(tensors[index])
    known: dict[torch.device, torch.device] = {}  # Tuples of the same objects compare at once.
    devices = [known.setdefault(device := tensor.device, device) for tensor in tensors]
    return Spans(tuple(devices), tuple(map(Tensor.data_ptr, tensors)), tuple(sizes), strided)


class Memory:
    """Checked tensors as numbered buffers. Valid while none of them is given other storage."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        *,
        streamed: bool | None = None,
        spans: Spans | None = None,
        own: Tensor | None = None,
        storages: Sequence[UntypedStorage | None] = (),
    ) -> None:
        """`spans` are the tensors', if known. Another process's buffers have only those."""
        self.tensors = tuple(tensors)
        self.storages = storages
        """If given, the buffers stay in these, whatever other storage their tensors get."""
        self.own = own
        """In a source, what its encoding has made for this run."""
        self.spans = spans = spans or spans_of(tensors)
        self.devices, self.addresses, self.strided = spans.devices, spans.addresses, spans.strided
        self.sizes_bytes, self._is_streamed = spans.sizes_bytes, streamed
        self._bytes: dict[int, Tensor] = {}
        self._uploads: dict[torch.device, Tensor] = {}

    @property
    def sizes(self) -> NDArray[np.uintp]:
        return self.spans.sizes

    @cached_property
    def is_streamed(self) -> bool:
        """Whether writes bypass the cache. Not for staging that this core reads again at once."""
        if self._is_streamed is None:
            return int(self.sizes[: len(self.devices)].sum()) >= STREAM_BYTES
        return self._is_streamed

    @property
    def signature(self) -> object:
        """All that a compiled copy depends on. Addresses are no part of it."""
        return self.devices, self.strided

    @property
    def on_host(self) -> _native.Buffers:
        return self.spans.on_host

    @property
    def device_numbers(self) -> tuple[list[torch.device], Ints]:
        return self.spans.device_numbers

    def bytes(self, index: int) -> Tensor:
        if (member := index - len(self.devices)) >= 0:
            buffer, offset = self.spans.members.rows[member, :2].tolist()
            return self.bytes(buffer)[offset:]
        if index not in self._bytes:
            storage = self.storages[index] if self.storages else None
            if storage is not None and self.sizes_bytes[index]:
                offset, size = self.addresses[index] - storage.data_ptr(), self.sizes_bytes[index]
                self._bytes[index] = _bytes_in(storage, offset, size)
            else:
                self._bytes[index] = as_bytes(self.tensors[index])
        return self._bytes[index]

    def addresses_on(self, device: torch.device) -> Tensor:
        """Every buffer's address, sent to a CUDA device without waiting for it."""
        if device not in self._uploads:
            table = torch.from_numpy(self.spans.begins.astype(np.int64)).pin_memory()
            self._uploads[device] = table.to(device, non_blocking=True)
        return self._uploads[device]

    def apart(self, views: Views, *others: Views) -> list[Views]:
        """With no series, and so on the tensors themselves. `others` are cut to match."""
        views, *rest = one_by_one(views, *others)
        return [self.spans.members.resolved(views, len(self.devices)), *rest]

    def uniform(self, views: Views, others: Views) -> tuple[Views, Views]:
        """Takes apart each series that has a strided member, or lies on several devices."""
        devices, on = self.device_numbers
        if not len(self.spans.members) or not (self.strided or len(devices) > 1):
            return views, others
        is_strided, last = self.spans.is_strided, views.buffer + buffers_spanned(views) - 1
        breaks = np.cumsum(is_strided | (np.diff(on, prepend=0) != 0))
        is_odd = np.asarray(is_strided[views.buffer] | (breaks[last] != breaks[views.buffer]))
        ours, theirs = self.apart(views[is_odd], others[is_odd])
        return Views.join([views[~is_odd], ours]), Views.join([others[~is_odd], theirs])

    def locate(self, views: Views, others: Views) -> tuple[Views, Views]:
        """Apply the tensors' real strides to `views`, and cut `others` to match."""
        views, others = self.uniform(views, others)
        if not self.strided or not len(views):
            return views, others
        pairs = []
        strided = np.where(np.isin(views.buffer, list(self.strided)), views.buffer, -1)
        for buffer, index in groups(strided):
            pair = views[index], others[index]
            if buffer >= 0:
                pair = restride(*pair, *self.strided[buffer])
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


def check_apart(written: Memory, read: Memory, labels: tuple[_Label, _Label]) -> None:
    """Refuse a written byte that is also read, or written twice."""
    tensors, count = written.tensors + read.tensors, len(written.tensors)

    def name(index: int) -> str:
        return labels[0](index) if index < count else labels[1](index - count)

    for index in written.strided:
        if _may_repeat(tensors[index]) and _share_a_byte(tensors[index]):
            raise PydistError(f"{name(index)} overlaps itself, as an expanded tensor does")
    addresses, sizes = written.addresses + read.addresses, written.sizes_bytes + read.sizes_bytes
    begins = np.concatenate([written.spans.begins, read.spans.begins])
    ends = begins + np.concatenate([written.sizes, read.sizes])
    if (np.sort(ends)[:-1] <= np.sort(begins)[1:]).all():
        return
    earlier: list[int] = []
    reach = 0
    for index in sorted(range(len(tensors)), key=addresses.__getitem__):
        if addresses[index] >= reach:
            earlier.clear()
        for other in earlier:
            first, second = sorted((index, other))
            a, b = tensors[first], tensors[second]
            touch = addresses[other] + sizes[other] > addresses[index] and a.device == b.device
            if touch and first < count and _share_a_byte(a, b):
                raise PydistError(f"{name(first)} and {name(second)} overlap in memory")
        earlier.append(index)
        reach = max(reach, addresses[index] + sizes[index])
