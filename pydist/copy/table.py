"""Copies within one device: a single call or launch, however many there are."""

import torch

from pydist import _native
from pydist.copy import fallback
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import FORMATS, WHOLE, UnitRange
from pydist.copy.memory import CPU, Memory
from pydist.core.dtypes import NAMES, itemsize
from pydist.core.geometry.views import Views
from pydist.core.planning.transforms import CAST, Blend, Cast, Transform


def has_engine(device: torch.device) -> bool:
    """Whether Rust or the CUDA kernels serve a device, and not the torch fallback."""
    return device == CPU or kernels_for(device) is not None


def can_convert(src: Views, dst: Views, transform: Transform) -> bool:
    """Whether an engine can apply a transform inside its copy. Each side has one dtype."""
    dtypes = {NAMES[src.dtype[0]], NAMES[dst.dtype[0]]}
    return isinstance(transform, Cast | Blend) and dtypes.issubset(FORMATS)


class CopyTable:
    """Copies between views on one device, by that device's engine or else by the fallback.

    It moves bytes or, with `converts`, converts elements as `can_convert` allows.
    """

    def __init__(
        self, src: Views, dst: Views, device: torch.device, *, converts: bool = False
    ) -> None:
        self._dtypes = (NAMES[src.dtype[0]], NAMES[dst.dtype[0]]) if converts else None
        src_unit, dst_unit = map(itemsize, self._dtypes) if self._dtypes else (1, 1)
        units = src_unit, dst_unit
        self._native = _native.Table(src.as_bytes(src_unit), dst.as_bytes(dst_unit), units)
        self._device = device
        self._kernels = None if device == CPU else kernels_for(device)
        if self._kernels:
            self._rows = self._kernels.upload_by_kernel(self._native.rows(), device, tiled=converts)

    def run(
        self, src: Memory, dst: Memory, transform: Transform = CAST, part: UnitRange | None = None
    ) -> None:
        """Run all the copies, or with an engine, only a `part`, on the caller's thread alone."""
        weights = (transform.weight, 1 - transform.weight) if isinstance(transform, Blend) else None
        threads = 1 if part else torch.get_num_threads()
        part = part or WHOLE
        if self._device == CPU:
            sides = src.on_host, dst.on_host
            if self._dtypes:
                self._native.convert(sides, part, self._dtypes, weights, threads)
            else:
                self._native.copy(sides, part, (threads, dst.is_streamed))
            return
        # Rust checks its own bounds, and the kernels and the fallback check none.
        self._native.check(src.sizes, dst.sizes)
        if self._kernels is None:
            fallback.copy_table(self._native.rows(), src, dst)
        elif self._dtypes:
            self._kernels.convert(self._rows, part, [src, dst], self._dtypes, weights)
        else:
            self._kernels.copy(self._rows, part, src, dst)
