"""Block FP8. A sender measures its blocks, swaps shared maxima, and settles their scales."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pydist.copy.checksums import checksums
from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, DTYPES, Memory
from pydist.copy.scaler import Scaler, Workspace
from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError, some
from pydist.core.geometry.series import one_by_one
from pydist.core.geometry.views import Ints, Views, cut_stream, groups
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.scaling import UNSCALED
from pydist.core.planning.transforms import CAST, Transform
from pydist.reshard.codecs.codec import Copies, Encoding, Exchange
from pydist.reshard.codecs.run_tensors import RunTensors

_EXPONENT, _FRACTION = 0x7F80_0000, 0x7F_FFFF


def scales_for(maxima: NDArray[np.int32], *, power_of_two: bool) -> NDArray[np.float32]:
    """From the bits of magnitudes. Always on the host: a GPU would multiply by 1 / 448."""
    scales = np.maximum(maxima.view(np.float32), np.float32(1e-12))
    scales /= np.float32(448)
    if power_of_two:
        return ((scales.view(np.int32) + _FRACTION) & _EXPONENT).view(np.float32)
    return scales


def _apart(memory: Memory, views: Views, places: Views, *others: Views) -> list[Views]:
    """Each member of a series has bins of its own."""
    views, places, *rest = one_by_one(views, places, *others)
    members, first = memory.spans.members, len(memory.devices)
    index = np.flatnonzero(views.buffer >= first)
    places.buffer[index] += members.bin[views.buffer[index] - first]
    return [members.resolved(views, first), places, *rest]


class _Reader:
    """A `Copier` for boxes of which some have places."""

    def __init__(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], workspace: Workspace
    ) -> None:
        src, dst, places = views
        plain = np.asarray(places.buffer == UNSCALED)
        self._copier = Copier((src[plain], dst[plain]), memories, workspace.scratch)
        src, places, dst = _apart(memories[0], src[~plain], places[~plain], dst[~plain])
        dst, src, places = memories[1].apart(dst, src, places)
        self._scaler = Scaler(src, dst, places, memories, workspace)

    def run(self, src: Memory, dst: Memory, transform: Transform = CAST) -> None:
        self._copier.run(src, dst)
        self._scaler.run(src, dst)


class BlockScaled(Encoding):
    exchanges = 1

    def __init__(self, run: RunTensors, scratch: Scratch) -> None:
        assert run.work.scaling is not None
        super().__init__(run, scratch)
        self._scaling, both = (scaling := run.work.scaling), (run.source, run.source)
        views, places = scaling.measured
        self._measure = Scaler(views, None, places, both, self._workspace(run.source))
        self._fetch = Copier(scaling.stored, both, scratch)

    def _workspace(self, source: Memory) -> Workspace:
        assert source.own is not None
        block, scratch = self._scaling.scheme.block, self.scratch
        return Workspace(source.own.device, block, scratch.spare, scratch)

    def reader(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], transform: Transform
    ) -> Copies:
        if not len(views[0]):
            return super().reader(views, memories, transform)
        return _Reader(views, memories, self._workspace(memories[0]))

    def prepare(self, run: RunTensors) -> Iterator[Exchange]:
        assert run.own is not None
        scaling = self._scaling
        self._measure.run(run.source, run.source)
        maxima = run.own.to(CPU, copy=True).view(torch.int32).numpy()
        if len(bad := np.flatnonzero(maxima >= _EXPONENT)):
            grids = np.unique(np.searchsorted(scaling.firsts, bad, "right") - 1)
            names = dict.fromkeys(scaling.names[grid] for grid in grids.tolist())
            raise PydistError(f"{some(names)} has a NaN or an infinity, and cannot be quantised")
        bins, blocks = scaling.shared
        shared = np.zeros(blocks.max(initial=-1) + 1, np.int32)
        np.maximum.at(shared, blocks, maxima[bins])
        sends = {peer: torch.from_numpy(shared[its]) for peer, its in scaling.sends.items()}
        receives = {
            peer: torch.from_numpy(0 * shared[its]) for peer, its in scaling.receives.items()
        }
        yield Exchange(sends, receives)
        for peer, theirs in receives.items():
            np.maximum.at(shared, scaling.receives[peer], theirs.numpy())
        maxima[bins] = shared[blocks]
        run.own.copy_(
            torch.from_numpy(scales_for(maxima, power_of_two=scaling.scheme.power_of_two))
        )
        self._fetch.run(run.source, run.source)

    def checksums(self, flow: Flow, memory: Memory) -> Ints:
        """What is sent is made once more, a part at a time."""
        if flow.places is None or (plain := np.asarray(flow.places.buffer == UNSCALED)).all():
            return super().checksums(flow, memory)
        workspace, sums = self._workspace(memory), np.zeros(len(flow.peer), np.int64)
        sums[plain] = super().checksums(flow[plain], memory)
        area = workspace.spare.on(workspace.device).tensors[2]
        whole = Views.packed(np.arange(len(sums)), flow.wire, 0, flow.views.shape)
        sides = _apart(memory, *(side[~plain] for side in (flow.views, flow.places, whole)))
        begins = np.cumsum(sides[0].numel) - sides[0].numel
        number, sides = cut_stream(begins, workspace.spare.area_bytes // 8, *sides)
        for _, index in groups(number * len(DTYPES) + sides[2].dtype):
            src, places, parts = (side[index] for side in sides)
            spare = Memory([area.view(DTYPES[parts.dtype[0]])], streamed=False)
            made = Views.packed(0, parts.dtype, np.cumsum(parts.nbytes) - parts.nbytes, src.shape)
            Scaler(src, made, places, (memory, spare), workspace).run(memory, spare)
            found = checksums(
                made, spare, made.dtype, made.dtype, workspace.scratch, firsts=parts.offset
            )
            np.add.at(sums, parts.buffer, found)
        return sums
