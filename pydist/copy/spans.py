"""Where buffers lie. Nothing here keeps one alive, so it may be remembered between runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.core.geometry.series import Members
from pydist.core.geometry.views import Ints

T = TypeVar("T", np.uintp, np.int64)

_HOST = torch.device("cpu")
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
        is_here = np.array([device == _HOST for device in devices], bool)[numbers]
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
