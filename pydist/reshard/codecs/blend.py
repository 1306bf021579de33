"""Blending: the destination becomes a weighted average of the source and its own old values."""

import math
from typing import Any, SupportsFloat

import torch

from pydist._warnings import warn
from pydist.copy.memory import DTYPES
from pydist.core.errors import PydistError
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.transforms import CAST, Blend, Transform

_WIDEST_GAP = 0.02
"""How far from its target, as a share of the value, a moving average may come to rest."""


def transform_for(blend: Any) -> Transform:
    """The transform that a user's `blend` asks for. A weight of 1 is a plain cast."""
    if blend is None:
        return CAST
    if not isinstance(blend, SupportsFloat) or not 0 <= float(blend) <= 1:
        raise PydistError(f"blend must be from 0 to 1, not {blend!r}")
    return CAST if float(blend) == 1 else Blend(float(blend))


def stall_of(blend: Blend, work: RankWork) -> str | None:
    """A message that says how far from its target a moving average would stop, if that is far.

    A step below half of the destination's last bit is rounded away, and so is every later one.
    """
    dtype_codes = work.dst.shard.dtypes[work.dst.used]
    for dtype in (torch.bfloat16, torch.float16):
        gap = torch.finfo(dtype).eps / 2 / (blend.weight or math.inf)
        if gap > _WIDEST_GAP and DTYPES.index(dtype) in dtype_codes:
            return (
                f"blend={blend.weight:g} cannot move a {dtype} that is within {gap:.0%} of its "
                "target"
            )
    return None


def check_blend(blend: Blend, work: RankWork, *, is_repeated: bool) -> None:
    """Warn of a first blend that is too fine for its destination, and refuse a second.

    One blend is right to the last bit. Repeated, its roundings add up to a wrong average.
    """
    stall = stall_of(blend, work)
    if stall is None:
        return
    way_out = "give the destination float32, or pass allow_rounding=True if that is meant"
    if is_repeated:
        raise PydistError(f"{stall}, so a moving average would stop short; {way_out}")
    warn(f"{stall}, so a second such run will be refused; {way_out}")
