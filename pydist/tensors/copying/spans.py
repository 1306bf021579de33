"""Where buffers lie. Nothing here keeps one alive, so it may be remembered between runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pydist import _native
from pydist.core.geometry.views import Ints

_HOST = torch.device("cpu")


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

    @classmethod
    def joined(cls, *parts: tuple["Spans", int]) -> Self:
        """So many of the first buffers of each."""
        devices, addresses, sizes = list[torch.device](), list[int](), list[int]()
        strided: dict[int, Strided] = {}
        for part, count in parts:
            strided |= {len(sizes) + i: x for i, x in part.strided.items() if i < count}
            devices += part.devices[:count]
            addresses += part.addresses[:count]
            sizes += part.sizes_bytes[:count]
        return cls(tuple(devices), tuple(addresses), tuple(sizes), strided)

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
