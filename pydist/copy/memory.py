"""Tensors as raw bytes. Every address that the copy engines see is taken and checked here.

A tensor's *span* is its bytes from the first to the last, with any gaps that its strides leave.
`Spans` says where some buffers lie and keeps none alive, so it may be remembered between runs.
A `Memory` adds the tensors themselves, for one run.

A view may be a *series*, whose outermost dim goes across buffers. Its *members* are extra buffer
numbers after the real ones, each of which stands for a real buffer from some offset on.
"""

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
from pydist.core.geometry.views import (
    Ints,
    SeriesMembers,
    Views,
    buffers_spanned,
    indices_by_key,
    restride,
    split_series,
    widen,
)

_Integer = TypeVar("_Integer", np.uintp, np.int64)

_NO_MEMBERS = SeriesMembers.join()


class _ArrayInterface:
    """Shows numpy the bytes at an address, and keeps their owner alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def array_at(address: int, nbytes: int, owner: object = None) -> NDArray[np.uint8]:
    """An array of the bytes at an address in host memory, which keeps `owner` alive."""
    return np.asarray(_ArrayInterface(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


@lru_cache(maxsize=8)
def _host_buffers(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> _native.Buffers:
    """Buffers for Rust. They own nothing, so they suit any live tensors with these spans."""
    return _native.Buffers(list(map(array_at, addresses, sizes)))


class Strided(NamedTuple):
    """The geometry of a tensor that is not contiguous."""

    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Spans:
    """Where numbered buffers lie: a device, an address and a size for each."""

    devices: tuple[torch.device, ...]
    addresses: tuple[int, ...]
    sizes_bytes: tuple[int, ...]
    strided: Mapping[int, Strided]
    """The buffers that are not contiguous."""

    @property
    def members(self) -> SeriesMembers:
        """The members of series, numbered after the real buffers. The arrays below include them."""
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
        """The buffers as Rust takes them. Those on other devices appear as empty."""
        devices, numbers = self.device_numbers
        is_on_host = np.array([device == CPU for device in devices], bool)[numbers]
        return _host_buffers(self.addresses, tuple((self.sizes * is_on_host).tolist()))

    @cached_property
    def is_strided(self) -> NDArray[np.bool_]:
        is_strided = np.zeros(len(self.devices), bool)
        is_strided[list(self.strided)] = True
        return np.append(is_strided, is_strided[self.members.buffer])


class Joined(Spans):
    """The first `count` buffers of each (part, count), one after another, and then members.

    It is cheap to make, since its arrays are joined from those that the parts have cached.
    """

    def __init__(self, parts: Sequence[tuple[Spans, int]], members: SeriesMembers) -> None:
        devices: list[torch.device] = []
        addresses: list[int] = []
        sizes: list[int] = []
        strided: dict[int, Strided] = {}
        for part, count in parts:
            for index, geometry in part.strided.items():
                if index < count:
                    strided[len(sizes) + index] = geometry
            devices += part.devices[:count]
            addresses += part.addresses[:count]
            sizes += part.sizes_bytes[:count]
        super().__init__(tuple(devices), tuple(addresses), tuple(sizes), strided)
        self._parts = parts
        self._members = members

    @property
    def members(self) -> SeriesMembers:
        return self._members

    def _with_members(
        self, arrays: Sequence[NDArray[_Integer]], per_offset_byte: int
    ) -> NDArray[_Integer]:
        """Join an array of each part, and append an entry for each member.

        A member has its buffer's entry, plus `per_offset_byte` for each byte of its offset.
        """
        taken = [array[:count] for array, (_, count) in zip(arrays, self._parts, strict=True)]
        real = np.concatenate(taken)
        members = real[self.members.buffer].astype(np.int64) + per_offset_byte * self.members.offset
        return np.append(real, np.maximum(members, 0).astype(real.dtype))

    @cached_property
    def begins(self) -> NDArray[np.uintp]:
        return self._with_members([part.begins for part, _ in self._parts], 1)

    @cached_property
    def sizes(self) -> NDArray[np.uintp]:
        return self._with_members([part.sizes for part, _ in self._parts], -1)

    @cached_property
    def device_numbers(self) -> tuple[list[torch.device], Ints]:
        by_part = [part.device_numbers for part, _ in self._parts]
        distinct = list(dict.fromkeys(device for devices, _ in by_part for device in devices))
        numbers = []
        for part_devices, part_numbers in by_part:
            renumbered = np.array(list(map(distinct.index, part_devices)), np.int64)
            numbers.append(renumbered[part_numbers])
        return distinct, self._with_members(numbers, 0)

    @cached_property
    def on_host(self) -> _native.Buffers:
        parts = [(part.on_host, count) for part, count in self._parts]
        return _native.Buffers.joined(parts, np.ascontiguousarray(self.members.rows[:, :2]))


DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in dtypes.NAMES)
"""torch's dtype for each of pydist's dtype codes."""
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
    """Whether a tensor's bytes exist. They do not on meta, or once offloading has freed them."""
    span = span_bytes(tensor)
    end = span + tensor.storage_offset() * tensor.itemsize if span else 0
    return not tensor.is_meta and bool(end <= tensor.untyped_storage().nbytes())


def identity(tensor: Tensor) -> object:
    """A key that is equal for tensors with the same elements in memory, or else the same object."""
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
    """Where these tensors lie now. This is hot: it runs over every tensor of a model."""
    strided = {
        index: Strided(
            tuple(tensor.shape), tuple(step * tensor.itemsize for step in tensor.stride())
        )
        for index, tensor in enumerate(tensors)
        if not tensor.is_contiguous()
    }
    sizes = [tensor.nbytes for tensor in tensors]
    for index in strided:
        sizes[index] = span_bytes(tensors[index])
    # Equal devices become one object, since tuples of the same objects compare at once.
    devices = [tensor.device for tensor in tensors]
    interned: dict[torch.device, torch.device] = {}
    shared_devices = tuple(map(interned.setdefault, devices, devices))
    return Spans(shared_devices, tuple(map(Tensor.data_ptr, tensors)), tuple(sizes), strided)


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
        """Number the tensors as buffers.

        Args:
            tensors: Have passed `check_plain`. There are none for another process's buffers.
            streamed: Whether writes bypass the cache. By default they do if the buffers are large.
            spans: Where the buffers lie, if that is already known.
            own: In a source, the tensor that its codec has made for this run, such as FP8 scales.
            storages: If given, the buffers stay in these, whatever storage their tensors get later.
        """
        self.tensors = tuple(tensors)
        self.storages = storages
        self.own = own
        spans = spans or spans_of(tensors)
        self.spans = spans
        self.devices = spans.devices
        self.addresses = spans.addresses
        self.strided = spans.strided
        self.sizes_bytes = spans.sizes_bytes
        self._is_streamed = streamed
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
        """A buffer, or a member of a series, as a flat uint8 tensor."""
        member = index - len(self.devices)
        if member >= 0:
            buffer, offset = self.spans.members.rows[member, :2].tolist()
            return self.bytes(buffer)[offset:]
        if index not in self._bytes:
            storage = self.storages[index] if self.storages else None
            if storage is not None and self.sizes_bytes[index]:
                offset = self.addresses[index] - storage.data_ptr()
                self._bytes[index] = _bytes_in(storage, offset, self.sizes_bytes[index])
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
        """Split each series into views of the real buffers, and cut `others` to match."""
        views, *rest = split_series(views, *others)
        return [self.spans.members.resolved(views, len(self.devices)), *rest]

    def uniform(self, views: Views, others: Views) -> tuple[Views, Views]:
        """Split each series that has a strided member or spans devices; cut `others` to match."""
        devices, device_of = self.device_numbers
        if not len(self.spans.members) or not (self.strided or len(devices) > 1):
            return views, others
        # A series is uniform if no buffer after its first is strided or begins another device.
        is_strided = self.spans.is_strided
        breaks_so_far = np.cumsum(is_strided | (np.diff(device_of, prepend=0) != 0))
        last_buffer = views.buffer + buffers_spanned(views) - 1
        has_break = breaks_so_far[last_buffer] != breaks_so_far[views.buffer]
        is_mixed = np.asarray(is_strided[views.buffer] | has_break)
        split_views, split_others = self.apart(views[is_mixed], others[is_mixed])
        return (
            Views.join([views[~is_mixed], split_views]),
            Views.join([others[~is_mixed], split_others]),
        )

    def locate(self, views: Views, others: Views) -> tuple[Views, Views]:
        """Apply the tensors' real strides to `views`, and cut `others` to match."""
        views, others = self.uniform(views, others)
        if not self.strided or not len(views):
            return views, others
        # All views of contiguous buffers make one group, under -1.
        strided_buffer = np.where(np.isin(views.buffer, list(self.strided)), views.buffer, -1)
        located, matched = [], []
        for buffer, index in indices_by_key(strided_buffer):
            pair = views[index], others[index]
            if buffer >= 0:
                pair = restride(*pair, *self.strided[buffer])
            located.append(pair[0])
            matched.append(pair[1])
        return Views.join(located), Views.join(matched)


def _share_a_byte(*tensors: Tensor) -> bool:
    """Whether any byte belongs to two of the tensors' elements. The planner's proof decides it."""
    ndim = max(tensor.ndim for tensor in tensors) + 1
    base = min(tensor.data_ptr() for tensor in tensors)
    rows = []
    for tensor in tensors:
        # An element's bytes are one more dim.
        itemsize = tensor.element_size()
        shape = (*tensor.shape, itemsize)
        strides = (*(step * itemsize for step in tensor.stride()), 1)
        rows.append([0, tensor.data_ptr() - base, *widen(shape, ndim, 1), *widen(strides, ndim, 0)])
    return _native.first_fault(np.array(rows, np.int64), None) is not None


def _may_overlap_itself(tensor: Tensor) -> bool:
    """A quick test, false where each dim steps clear over the smaller ones, as a slice's do."""
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def check_apart(written: Memory, read: Memory, labels: tuple[_Label, _Label]) -> None:
    """Refuse a written byte that is also read, or written twice.

    `labels` name a written and a read buffer from its number, for the error.
    """
    tensors = written.tensors + read.tensors
    written_count = len(written.tensors)

    def name(index: int) -> str:
        return labels[0](index) if index < written_count else labels[1](index - written_count)

    for index in written.strided:
        if _may_overlap_itself(tensors[index]) and _share_a_byte(tensors[index]):
            raise PydistError(f"{name(index)} overlaps itself, as an expanded tensor does")

    # Usually no two spans touch, which numpy sees at once.
    begins = np.concatenate([written.spans.begins, read.spans.begins])
    ends = begins + np.concatenate([written.sizes, read.sizes])
    if (np.sort(ends)[:-1] <= np.sort(begins)[1:]).all():
        return

    # Spans that do overlap may still interleave, so sweep by address and compare their elements.
    addresses = written.addresses + read.addresses
    sizes = written.sizes_bytes + read.sizes_bytes
    open_spans: list[int] = []
    reach = 0
    for index in sorted(range(len(tensors)), key=addresses.__getitem__):
        if addresses[index] >= reach:
            open_spans.clear()
        for other in open_spans:
            first, second = sorted((index, other))
            spans_overlap = (
                addresses[other] + sizes[other] > addresses[index]
                and tensors[first].device == tensors[second].device
            )
            is_written = first < written_count
            if spans_overlap and is_written and _share_a_byte(tensors[first], tensors[second]):
                raise PydistError(f"{name(first)} and {name(second)} overlap in memory")
        open_spans.append(index)
        reach = max(reach, addresses[index] + sizes[index])
