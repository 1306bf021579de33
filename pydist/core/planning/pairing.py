"""Which source tensor feeds each destination tensor. The two layouts may have different models."""

from collections.abc import Sequence

import numpy as np

from pydist.core import dtypes
from pydist.core.errors import PydistError, some
from pydist.core.geometry.views import Ints
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import CODE, SCALE
from pydist.core.models.wrappers import likely_cause, plain_names

UNMOVED = -1
_CODE = dtypes.CODES[CODE]
_HINT = "select what both have with only="


def _has_scales(side: LayoutIndex, number: int) -> bool:
    is_named = side.names[number] + SCALE in side.catalog.ids
    return bool(side.scheme) and is_named and bool(side.dtypes[number] == _CODE)


def _rescaled(src: LayoutIndex, dst: LayoutIndex, ids: Sequence[int]) -> tuple[set[int], set[int]]:
    """The destination's tensors that are quantised or dequantised, and the scales used up so."""
    found, spent = set[int](), set[int]()
    for number, source in enumerate(ids) if src.scheme or dst.scheme else ():
        if source == UNMOVED:
            continue
        before, after = _has_scales(src, source), _has_scales(dst, number)
        if before and after and src.scheme and dst.scheme:
            is_rough = dst.scheme.power_of_two and not src.scheme.power_of_two
            if is_rough or src.scheme.block != dst.scheme.block:
                raise PydistError(
                    f"{dst.names[number]} is {src.scheme!r} in the source and {dst.scheme!r} in "
                    "the destination; quantising twice loses more, so go through a plain layout"
                )
        plain = dst.dtypes[number] if before else src.dtypes[source]
        if before != after and dtypes.NAMES[plain] in dtypes.CASTABLE:
            found.add(number)
            spent.update([src.catalog.ids[src.names[source] + SCALE]] if before else [])
    return found, spent


def pair_tensors(src: LayoutIndex, dst: LayoutIndex, only: Sequence[str] | None) -> Ints:
    """The source's number for each destination tensor, and last an UNMOVED for PADDING to find.

    Scales that are made on the way get their weight's number, plus the count of the source's.
    """
    have, want = src.catalog.ids, dst.catalog.ids
    if not have.keys() >= want.keys():
        plain = {new: have[name] for name, new in plain_names(have).items()}
        have = {n: plain[new] for n, new in plain_names(want).items() if new in plain} | have
    if only is None:
        chosen = list(want)
    else:
        chosen = [name for pattern in only for name in dst.catalog.matching(pattern, "only")]
    if dst.scheme:
        chosen += [name + SCALE for name in chosen if name + SCALE in want]
        chosen += [name.removesuffix(SCALE) for name in chosen if name.removesuffix(SCALE) in want]
    ids = [UNMOVED] * len(dst.dtypes)
    for name in chosen:
        if name in have and ids[want[name]] not in (UNMOVED, have[name]):
            raise PydistError(
                f"the destination ties {name} to {src.names[ids[want[name]]]}, "
                "but the source keeps them apart; choose one with only="
            )
        if name in have:
            ids[want[name]] = have[name]
    rescaled, spent = _rescaled(src, dst, ids)
    for number in rescaled:
        if dst.dtypes[number] == _CODE:
            ids[want[dst.names[number] + SCALE]] = len(src.names) + ids[number]
    # A tensor that no rank loads, such as a prediction layer, need not be in the source.
    if absent := [name for name in chosen if ids[want[name]] == UNMOVED and want[name] in dst.held]:
        raise PydistError(
            f"the source's model lacks {some(absent)}; {_HINT}{likely_cause(absent, have)}"
        )
    if only is None and (spare := set(have.values()).difference(ids, spent)):
        names = (src.names[index] for index in sorted(spare))
        raise PydistError(
            f"the destination's model lacks {some(names)}; {_HINT}{likely_cause((), have)}"
        )

    src_shapes, src_codes = list(src.catalog.shapes.values()), src.dtypes.tolist()
    for (name, shape), code, source in zip(
        dst.catalog.shapes.items(), dst.dtypes.tolist(), ids, strict=False
    ):
        if not 0 <= source < len(src_shapes):
            continue
        if src_shapes[source] != shape:
            raise PydistError(
                f"{name} has shape {src_shapes[source]} in the source's model "
                f"and {shape} in the destination's"
            )
        if want[name] not in rescaled:
            dtypes.check_cast(name, dtypes.NAMES[src_codes[source]], dtypes.NAMES[code])
    return np.array(ids, np.int64)
