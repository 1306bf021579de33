"""Checks of what a run is asked to do, beyond whether its tensors fit."""

import math
from typing import Any, SupportsFloat

import torch

from pydist.core.errors import PydistError
from pydist.core.job.ballot import Ballot
from pydist.core.layouts.groups import ZERO_CENTERED
from pydist.core.planning.rank_work import RankWork
from pydist.core.planning.transforms import CAST, Blend, Transform
from pydist.tensors.copying.memory import DTYPES
from pydist.tensors.warning import warn

_WIDEST_GAP = 0.02


def transform_for(blend: Any) -> Transform:
    if blend is None:
        return CAST
    if not isinstance(blend, SupportsFloat) or not 0 <= float(blend) <= 1:
        raise PydistError(f"blend must be from 0 to 1, not {blend!r}")
    return CAST if float(blend) == 1 else Blend(float(blend))


def warn_if_too_coarse(blend: Blend, work: RankWork) -> None:
    """A step below half of the last bit is rounded away, so the average stops short for good."""
    codes = work.dst.shard.dtypes[work.dst.used]
    for dtype in (torch.bfloat16, torch.float16):
        gap = torch.finfo(dtype).eps / 2 / (blend.weight or math.inf)
        if gap > _WIDEST_GAP and DTYPES.index(dtype) in codes:
            warn(
                f"blend={blend.weight:g} cannot move a {dtype} that is within {gap:.0%} of its "
                "target; give the destination float32"
            )


def check_conventions(ballot: Ballot) -> None:
    """Two Megatron models may both store their norms less one, but not one of them alone."""
    ends = (f"{ZERO_CENTERED} of the {side}" for side in ("source", "destination"))
    if len({value for topic in ends for value in ballot.values(topic, bool)}) > 1:
        raise PydistError(
            f"the models differ in {ZERO_CENTERED}, so every norm would be off by one"
        )
