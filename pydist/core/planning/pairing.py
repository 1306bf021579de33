"""Which source tensor feeds each destination tensor. The two layouts may have different models."""

from collections.abc import Sequence

import numpy as np

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.geometry.views import Ints
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.wrappers import peft_hint, plain_names

UNMOVED = -1
_HINT = "select what both have with only="


def pair_tensors(src: LayoutIndex, dst: LayoutIndex, only: Sequence[str] | None) -> Ints:
    """The source's number for each destination tensor, and last an UNMOVED for PADDING to find."""
    have, want = src.catalog.ids, dst.catalog.ids
    if not have.keys() >= want.keys():
        plain = {new: have[name] for name, new in plain_names(have).items()}
        have = {n: plain[new] for n, new in plain_names(want).items() if new in plain} | have
    if only is None:
        chosen = list(want)
    else:
        chosen = [name for pattern in only for name in dst.catalog.matching(pattern, "only")]
    ids = [UNMOVED] * len(dst.dtypes)
    for name in chosen:
        if name in have and ids[want[name]] not in (UNMOVED, have[name]):
            raise PydistError(
                f"the destination ties {name} to {src.names[ids[want[name]]]}, "
                "but the source keeps them apart; choose one with only="
            )
        if name in have:
            ids[want[name]] = have[name]
    # A tensor that no rank loads, such as a prediction layer, need not be in the source.
    if absent := [name for name in chosen if ids[want[name]] == UNMOVED and want[name] in dst.held]:
        raise PydistError(
            f"the source's model lacks {some(absent)}; {_HINT}{peft_hint(have | want)}"
        )
    if only is None and (spare := set(have.values()).difference(ids)):
        names = (src.names[index] for index in sorted(spare))
        raise PydistError(f"the destination's model lacks {some(names)}; {_HINT}{peft_hint(have)}")

    src_shapes, src_codes = list(src.catalog.shapes.values()), src.dtypes.tolist()
    for (name, shape), code, source in zip(
        dst.catalog.shapes.items(), dst.dtypes.tolist(), ids, strict=False
    ):
        if source == UNMOVED:
            continue
        if src_shapes[source] != shape:
            raise PydistError(
                f"{name} has shape {src_shapes[source]} in the source's model "
                f"and {shape} in the destination's"
            )
        dtypes.check_cast(name, dtypes.NAMES[src_codes[source]], dtypes.NAMES[code])
    return np.array(ids, np.int64)
