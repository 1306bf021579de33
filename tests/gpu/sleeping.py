"""Memory as vLLM's sleep mode has it: a private pool whose addresses get other pages on waking."""

import ctypes

import torch
from cuda.bindings import driver

_PAGE_BYTES = 2 << 20
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_KEPT = []
"""torch may call a pool's functions until the process ends."""


def _call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, status
    return results[0] if results else None


class SleepingPool:
    def __init__(self, device):
        self._device, self._sizes = device, {}
        self._functions = _ALLOCATE(self._allocate), _FREE(lambda *_: None)
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in self._functions)
        self._allocator = torch._C._cuda_customAllocator(*addresses)
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool(self._allocator)
        _KEPT.append(self)

    def _allocate(self, nbytes, *_):
        size = -(-nbytes // _PAGE_BYTES) * _PAGE_BYTES
        address = int(_call(driver.cuMemAddressReserve, size, 0, 0, 0))
        self._sizes[address] = size
        self._map(address, size)
        return address

    def _map(self, address, size):
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for place in (kind.location, access.location):
            place.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            place.id = self._device.index
        pages = _call(driver.cuMemCreate, size, kind, 0)
        _call(driver.cuMemMap, address, size, 0, pages, 0)
        _call(driver.cuMemRelease, pages)
        _call(driver.cuMemSetAccess, address, size, [access], 1)

    def empty(self, shape, dtype=torch.float32):
        with torch.cuda.device(self._device), torch.cuda.use_mem_pool(self._pool):
            return torch.empty(shape, dtype=dtype, device=self._device)

    def sleep(self):
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            for address, size in self._sizes.items():
                _call(driver.cuMemUnmap, address, size)

    def wake(self):
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            for address, size in self._sizes.items():
                self._map(address, size)
