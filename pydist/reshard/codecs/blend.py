"""Blending: the destination becomes a weighted average of the source and its own old values."""

import math
from typing import SupportsFloat

import torch

from pydist._warnings import warn
from pydist.copy.memory import DTYPES
from pydist.core.errors import PydistError
from pydist.core.models.quantized import quantized_names
from pydist.core.planning.report import ReshardReport
from pydist.core.planning.transforms import Blend, Transform
from pydist.reshard.codecs.codec import Codec, CodecRequest, RunTensors

_WIDEST_GAP = 0.02
"""How far from its target, as a share of the value, a moving average may come to rest."""


def _weight_of(blend: object) -> float:
    """The source's share of the result, from the user's `blend`."""
    if blend is None:
        return 1
    if not isinstance(blend, SupportsFloat) or not 0 <= float(blend) <= 1:
        raise PydistError(f"blend must be from 0 to 1, not {blend!r}")
    return float(blend)


def _stall_of(run: RunTensors) -> str | None:
    """A message that says how far from its target a moving average would stop, if that is far.

    A step below half of the destination's last bit is rounded away, and so is every later one.
    """
    assert isinstance(run.transform, Blend)
    weight = run.transform.weight
    dtype_codes = run.work.dst.shard.dtypes[run.work.dst.used]
    for dtype in (torch.bfloat16, torch.float16):
        gap = torch.finfo(dtype).eps / 2 / (weight or math.inf)
        if gap > _WIDEST_GAP and DTYPES.index(dtype) in dtype_codes:
            return f"blend={weight:g} cannot move a {dtype} that is within {gap:.0%} of its target"
    return None


class BlendCodec(Codec):
    """Values travel in the source's dtype, and the copy engine blends them where they land."""

    def __init__(self) -> None:
        self._has_stalled = False
        """Whether an earlier run's steps were too fine for its destination."""

    def serves(self, request: CodecRequest) -> bool:
        return _weight_of(request.blend) != 1

    def transform(self, request: CodecRequest) -> Transform:
        if request.verify:
            raise PydistError("verify cannot go with blend, which leaves the two ends unequal")
        if request.delta:
            raise PydistError("blend cannot go with delta, which needs the two ends equal")
        return Blend(_weight_of(request.blend))

    def check(self, request: CodecRequest, run: RunTensors) -> None:
        if run.work.scaling or quantized_names(request.plan.src.model):
            raise PydistError("blend cannot go with quantised weights")

        # One blend is right to the last bit. Repeated, its roundings add up to a wrong average.
        stall = None if request.allow_rounding else _stall_of(run)
        if stall is None:
            return
        way_out = "give the destination float32, or pass allow_rounding=True if that is meant"
        if self._has_stalled:
            raise PydistError(f"{stall}, so a moving average would stop short; {way_out}")
        warn(f"{stall}, so a second such run will be refused; {way_out}")

    def finish(self, run: RunTensors, dense: ReshardReport, *, was_staged: bool) -> ReshardReport:
        if _stall_of(run):
            self._has_stalled = True
        return dense
