"""A sender's scales in one run. It measures its blocks, swaps shared maxima, and settles them."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.core.errors import PydistError, some
from pydist.core.geometry.views import Ints, Views, cut_stream, groups
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.scaling import UNSCALED, Scaling
from pydist.tensors.copying.checksums import checksums
from pydist.tensors.copying.copier import Copier
from pydist.tensors.copying.memory import CPU, DTYPES, Memory
from pydist.tensors.copying.scaler import Scaler, Workspace
from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.running.run_tensors import RunTensors

_EXPONENT, _FRACTION = 0x7F80_0000, 0x7F_FFFF


def scales_for(maxima: NDArray[np.int32], *, power_of_two: bool) -> NDArray[np.float32]:
    """From the bits of magnitudes. Always on the host: a GPU would multiply by 1 / 448."""
    scales = np.maximum(maxima.view(np.float32), np.float32(1e-12))
    scales /= np.float32(448)
    if power_of_two:
        return ((scales.view(np.int32) + _FRACTION) & _EXPONENT).view(np.float32)
    return scales


class ScalingCopier:
    """A `Copier` for boxes of which some have places."""

    def __init__(
        self, views: list[Views], memories: tuple[Memory, Memory], workspace: Workspace
    ) -> None:
        src, dst, places = views
        plain = np.asarray(places.buffer == UNSCALED)
        self._copier = Copier((src[plain], dst[plain]), memories, workspace.scratch)
        self._scaler = Scaler(src[~plain], dst[~plain], places[~plain], memories, workspace)

    def run(self, src: Memory, dst: Memory, transform: object = None) -> None:
        self._copier.run(src, dst)
        self._scaler.run(src, dst)


class Scales:
    def __init__(self, scaling: Scaling, scratch: Scratch, run: RunTensors) -> None:
        self._scaling, both = scaling, (run.source, run.source)
        bins = len(run.work.src.used)
        self.workspace = Workspace(
            run.source.devices[bins], bins, scaling.scheme.block, scratch.spare, scratch
        )
        self._measure = Scaler(scaling.measured[0], None, scaling.measured[1], both, self.workspace)
        self._fetch = Copier(scaling.stored, both, scratch)
        self._maxima = self._shared = np.empty(0, np.int32)

    def measure(self, run: RunTensors) -> dict[int, Tensor]:
        """One pass over the source. Returns what to send to each peer."""
        scaling = self._scaling
        self._measure.run(run.source, run.source)
        self._maxima = run.bins.to(CPU, copy=True).view(torch.int32).numpy()
        if len(bad := np.flatnonzero(self._maxima >= _EXPONENT)):
            grids = np.unique(np.searchsorted(scaling.firsts, bad, "right") - 1)
            names = dict.fromkeys(scaling.names[grid] for grid in grids.tolist())
            raise PydistError(f"{some(names)} has a NaN or an infinity, and cannot be quantised")
        bins, blocks = scaling.shared
        self._shared = np.zeros(blocks.max(initial=-1) + 1, np.int32)
        np.maximum.at(self._shared, blocks, self._maxima[bins])
        return {peer: torch.from_numpy(self._shared[its]) for peer, its in scaling.sends.items()}

    def inbox(self) -> dict[int, Tensor]:
        sizes = {peer: len(blocks) for peer, blocks in self._scaling.receives.items()}
        return {peer: torch.zeros(n, dtype=torch.int32, device=CPU) for peer, n in sizes.items()}

    def settle(self, run: RunTensors, received: Iterable[tuple[int, Tensor]]) -> None:
        scaling = self._scaling
        for peer, theirs in received:
            np.maximum.at(self._shared, scaling.receives[peer], theirs.numpy())
        self._maxima[scaling.shared[0]] = self._shared[scaling.shared[1]]
        scales = scales_for(self._maxima, power_of_two=scaling.scheme.power_of_two)
        run.bins.copy_(torch.from_numpy(scales))
        self._fetch.run(run.source, run.source)

    def checksums(self, flow: Flow, run: RunTensors) -> Ints:
        """Of what is sent, which is made once more, a part at a time."""
        assert flow.places is not None
        workspace, sums = self.workspace, np.zeros(len(flow.peer), np.int64)
        plain = np.asarray(flow.places.buffer == UNSCALED)
        rest = flow[plain]
        sums[plain] = checksums(rest.views, run.source, rest.origin, rest.wire, workspace.scratch)
        if plain.all():
            return sums
        area, numel = workspace.spare.on(workspace.device).tensors[2], flow.views.numel[~plain]
        whole = Views.packed(np.arange(len(sums)), flow.wire, 0, flow.views.shape)
        sides = [side[~plain] for side in (flow.views, flow.places, whole)]
        number, sides = cut_stream(
            np.cumsum(numel) - numel, workspace.spare.area_bytes // 8, *sides
        )
        for _, index in groups(number * len(DTYPES) + sides[2].dtype):
            src, places, parts = (side[index] for side in sides)
            spare = Memory([area.view(DTYPES[parts.dtype[0]])], streamed=False)
            made = Views.packed(0, parts.dtype, np.cumsum(parts.nbytes) - parts.nbytes, src.shape)
            Scaler(src, made, places, (run.source, spare), workspace).run(run.source, spare)
            found = checksums(
                made, spare, made.dtype, made.dtype, workspace.scratch, firsts=parts.offset
            )
            np.add.at(sums, parts.buffer, found)
        return sums
