"""Copies within one device: a single call or launch, however many there are."""

import torch

from pydist import _native
from pydist.copy import fallback
from pydist.copy.kernels import kernels_for
from pydist.copy.launchers import FORMATS, WHOLE, Part
from pydist.copy.memory import CPU, Memory
from pydist.core.dtypes import NAMES, itemsize
from pydist.core.geometry.views import Views
from pydist.core.planning.transforms import CAST, Blend, Cast, Transform


def has_engine(device: torch.device) -> bool:
    """Whether Rust or the kernels serve it, and not the torch fallback."""
    return device == CPU or kernels_for(device) is not None


def can_convert(src: Views, dst: Views, transform: Transform) -> bool:
    """Whether an engine can do this inside its copy. Each side has one dtype."""
    dtypes = {NAMES[src.dtype[0]], NAMES[dst.dtype[0]]}
    return isinstance(transform, Cast | Blend) and dtypes.issubset(FORMATS)


class Table:
    """It moves bytes or, with `converts`, elements that `can_convert` allows."""

    def __init__(
        self, src: Views, dst: Views, device: torch.device, *, converts: bool = False
    ) -> None:
        self._dtypes = (NAMES[src.dtype[0]], NAMES[dst.dtype[0]]) if converts else None
        before, after = map(itemsize, self._dtypes or ("uint8", "uint8"))
        self._native = _native.Table(src.as_bytes(before), dst.as_bytes(after), (before, after))
        self._device = device
        self._kernels = None if device == CPU else kernels_for(device)
        if self._kernels:
            self._rows = self._kernels.upload_by_kernel(self._native.rows(), device, tiled=converts)

    def run(
        self, src: Memory, dst: Memory, transform: Transform = CAST, part: Part | None = None
    ) -> None:
        """A `part` needs an engine, and runs on the caller's thread alone."""
        weights = (transform.weight, 1 - transform.weight) if isinstance(transform, Blend) else None
        threads, part = (1, part) if part else (torch.get_num_threads(), WHOLE)
        if self._device == CPU:
            sides = src.on_host, dst.on_host
            if self._dtypes:
                self._native.convert(sides, part, self._dtypes, weights, threads)
            else:
                self._native.copy(sides, part, (threads, dst.is_streamed))
            return
        self._native.check(src.sizes, dst.sizes)
        if self._kernels is None:
            fallback.copy_table(self._native.rows(), src, dst)
        elif self._dtypes:
            self._kernels.convert(self._rows, part, [src, dst], self._dtypes, weights)
        else:
            self._kernels.copy(self._rows, part, src, dst)
