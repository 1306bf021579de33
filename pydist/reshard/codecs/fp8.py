"""Block FP8: the sender quantises or dequantises, so the destination's form is what travels.

The plan gives each sender one derived tensor, with a *bin* for each block that it touches. Before
the first round a sender measures its blocks' largest magnitudes into the bins, swaps those of
blocks that it shares with other senders, and turns them into scales. Each box that it then reads
has a *place*, which says where the box lies among the blocks.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydist.copy.checksums import checksums
from pydist.copy.copier import Copier
from pydist.copy.memory import CPU, DTYPES, Memory
from pydist.copy.paging import holding_views
from pydist.copy.scaler import Scaler, Workspace, scaled_checksums
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.views import Ints, Views, cut_stream, indices_by_key, split_series
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.scaling import UNSCALED
from pydist.core.planning.transforms import CAST, Transform
from pydist.reshard.codecs.codec import (
    Codec,
    CodecRequest,
    CompiledCopy,
    Encoder,
    HostExchange,
    RunTensors,
    device_for_derived,
)

_EXPONENT_MASK = 0x7F80_0000
"""Of a float32. A magnitude with these bits or more is an infinity or a NaN."""
_FRACTION_MASK = 0x7F_FFFF
_LARGEST_CODE = 448
"""The largest value of float8_e4m3fn."""
_LEAST_MAGNITUDE = 1e-12
"""Taken for a block of zeros, so that no scale is zero."""
_PAGED_NUMEL = 16 << 20


class BlockFp8Codec(Codec):
    """Serves the plans in which only one end is in block FP8."""

    def serves(self, request: CodecRequest) -> bool:
        return request.work_for(CAST).scaling is not None

    def derive(self, run: RunTensors) -> Tensor:
        assert run.work.scaling is not None
        device = device_for_derived(run.src.memory)
        return torch.zeros(run.work.scaling.bins, dtype=torch.float32, device=device)

    def scratch_bytes(self, budget_bytes: int) -> int:
        # The encoder also uses the scratch's spare, which is as large again.
        return budget_bytes // 2

    def encoder(self, run: RunTensors, scratch: Scratch) -> Encoder:
        return BlockFp8Encoder(run, scratch)


def scales_for(maxima: NDArray[np.int32], *, power_of_two: bool) -> NDArray[np.float32]:
    """The scale of each block, from the float32 bits of its largest magnitude.

    This always runs on the host. A GPU would multiply by 1 / 448, which rounds differently.
    """
    scales = np.maximum(maxima.view(np.float32), np.float32(_LEAST_MAGNITUDE))
    scales /= np.float32(_LARGEST_CODE)
    if power_of_two:
        rounded_up = (scales.view(np.int32) + _FRACTION_MASK) & _EXPONENT_MASK
        return rounded_up.view(np.float32)
    return scales


def _split_members(memory: Memory, views: Views, places: Views, *others: Views) -> list[Views]:
    """Give each member of a series a row of its own, since each has bins of its own."""
    views, places, *split_others = split_series(views, places, *others)
    members = memory.spans.members
    first_member = len(memory.devices)
    rows = np.flatnonzero(views.buffer >= first_member)
    places.buffer[rows] += members.bin[views.buffer[rows] - first_member]
    return [members.resolved(views, first_member), places, *split_others]


class _ScalingCopy:
    """A copy of boxes of which some are scaled on the way, and the others only cast."""

    def __init__(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], workspace: Workspace
    ) -> None:
        src, dst, places = views
        is_unscaled = np.asarray(places.buffer == UNSCALED)
        self._copier = Copier((src[is_unscaled], dst[is_unscaled]), memories, workspace.scratch)

        is_scaled = ~is_unscaled
        source, target = memories
        src, places, dst = _split_members(source, src[is_scaled], places[is_scaled], dst[is_scaled])
        dst, src, places = target.apart(dst, src, places)
        self._scaler = Scaler(src, dst, places, memories, workspace)

    def run(self, src: Memory, dst: Memory, transform: Transform = CAST) -> None:
        self._copier.run(src, dst)
        self._scaler.run(src, dst)


class BlockFp8Encoder(Encoder):
    """Fills the bins with scales before each run, and scales the boxes that are read."""

    exchanges = 1

    def __init__(self, run: RunTensors, scratch: Scratch) -> None:
        assert run.work.scaling is not None
        super().__init__(run, scratch)
        self._scaling = run.work.scaling
        # Both copies read the source's tensors and write its bins.
        memories = (run.source, run.source)
        views, places = self._scaling.measured
        self._measure = Scaler(views, None, places, memories, self._workspace(run.source))
        self._fetch_stored_scales = Copier(self._scaling.stored, memories, scratch)

    def _workspace(self, source: Memory) -> Workspace:
        assert source.own is not None
        block = self._scaling.scheme.block
        return Workspace(source.own.device, block, self.scratch.spare, self.scratch)

    def reader(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], transform: Transform
    ) -> CompiledCopy:
        if not len(views[0]):
            return super().reader(views, memories, transform)
        return _ScalingCopy(views, memories, self._workspace(memories[0]))

    def prepare(self, run: RunTensors) -> Iterator[HostExchange]:
        assert run.derived is not None
        scaling = self._scaling
        self._measure_source(run)
        # Magnitudes are compared by their bits, which are in the same order and put a NaN last.
        maxima = run.derived.to(CPU, copy=True).view(torch.int32).numpy()
        self._require_finite(maxima)

        # A block that is cut among senders takes the largest magnitude that any of them has.
        bins, blocks = scaling.shared
        shared = np.zeros(blocks.max(initial=-1) + 1, np.int32)
        np.maximum.at(shared, blocks, maxima[bins])
        sends = {peer: torch.from_numpy(shared[sent]) for peer, sent in scaling.sends.items()}
        receives = {
            peer: torch.from_numpy(np.zeros_like(shared[received]))
            for peer, received in scaling.receives.items()
        }
        yield HostExchange(sends, receives)
        for peer, peer_maxima in receives.items():
            np.maximum.at(shared, scaling.receives[peer], peer_maxima.numpy())
        maxima[bins] = shared[blocks]

        scales = scales_for(maxima, power_of_two=scaling.scheme.power_of_two)
        run.derived.copy_(torch.from_numpy(scales))
        with holding_views(run.pager, scaling.stored[:1], run.source):
            self._fetch_stored_scales.run(run.source, run.source)

    def _measure_source(self, run: RunTensors) -> None:
        """Raise each bin to its block's largest magnitude. A paged source is read in parts."""
        source = run.source
        if run.pager is None:
            self._measure.run(source, source)
            return
        views, places = self._scaling.measured
        begins = np.cumsum(views.numel) - views.numel
        part, (views, places) = cut_stream(begins, _PAGED_NUMEL, views, places)
        for _, rows in indices_by_key(part):
            measure = Scaler(
                views[rows], None, places[rows], (source, source), self._workspace(source)
            )
            with holding_views(run.pager, [views[rows]], source):
                measure.run(source, source)

    def _require_finite(self, maxima: NDArray[np.int32]) -> None:
        bad_bins = np.flatnonzero(maxima >= _EXPONENT_MASK)
        if len(bad_bins):
            grids = np.unique(np.searchsorted(self._scaling.firsts, bad_bins, "right") - 1)
            names = abbreviate(dict.fromkeys(self._scaling.names[grid] for grid in grids.tolist()))
            raise PydistError(f"{names} has a NaN or an infinity, and cannot be quantised")

    def checksums(self, flow: Flow, memory: Memory) -> Ints:
        """The scaled values were not kept, so they are made once more."""
        if flow.places is None:
            return super().checksums(flow, memory)
        is_unscaled = np.asarray(flow.places.buffer == UNSCALED)
        if is_unscaled.all():
            return super().checksums(flow, memory)

        workspace = self._workspace(memory)
        sums = np.zeros(len(flow.peer), np.int64)
        sums[is_unscaled] = super().checksums(flow[is_unscaled], memory)

        # Each transfer is a buffer of `positions`, so a part knows its transfer and its offset.
        positions = Views.packed(np.arange(len(sums)), flow.wire, 0, flow.views.shape)
        is_scaled = ~is_unscaled
        sides = _split_members(
            memory, flow.views[is_scaled], flow.places[is_scaled], positions[is_scaled]
        )
        src, places, positions = sides
        by_kernel = scaled_checksums(src, places, positions, memory, workspace)
        if by_kernel is None:
            _add_in_parts(sums, sides, memory, workspace)
        else:
            sums[: len(by_kernel)] += by_kernel
        return sums


def _add_in_parts(sums: Ints, sides: list[Views], memory: Memory, workspace: Workspace) -> None:
    """Scale boxes into scratch, and add their checksums. `sides` are as for `scaled_checksums`."""
    area = workspace.spare.on(workspace.device).tensors[2]
    numel = sides[0].numel
    part_numel = workspace.spare.area_bytes // int(ITEMSIZES[sides[2].dtype].max())
    part, sides = cut_stream(np.cumsum(numel) - numel, part_numel, *sides)
    for _, rows in indices_by_key(part * len(DTYPES) + sides[2].dtype):
        src, places, positions = (side[rows] for side in sides)
        spare = Memory([area.view(DTYPES[positions.dtype[0]])], streamed=False)
        offsets = np.cumsum(positions.nbytes) - positions.nbytes
        made = Views.packed(0, positions.dtype, offsets, src.shape)
        Scaler(src, made, places, (memory, spare), workspace).run(memory, spare)
        part_sums = checksums(
            made, spare, made.dtype, made.dtype, workspace.scratch, firsts=positions.offset
        )
        np.add.at(sums, positions.buffer, part_sums)
