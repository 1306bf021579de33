"""Which source tensor feeds each destination tensor. The two layouts may have different models."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pydist.core import dtypes
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.views import Ints
from pydist.core.layouts.index import LayoutIndex
from pydist.core.models.block_fp8 import CODE_DTYPE, SCALE_SUFFIX
from pydist.core.models.names import likely_cause, plain_names

UNMOVED = -1
"""In place of a source tensor's number: the plan leaves this tensor alone."""
_CODE = dtypes.CODES[CODE_DTYPE]
_HINT = "select what both have with only="


def pair_tensors(src: LayoutIndex, dst: LayoutIndex, only: Sequence[str] | None) -> Ints:
    """The source's number for each destination tensor, and last an UNMOVED for PADDING to find.

    Scales that are made on the way get their weight's number, plus the count of the source's
    tensors. It refuses models that differ in a name or a shape, and dtypes that cannot be cast.
    """
    dst_ids = dst.catalog.ids
    src_ids = _source_ids_by_name(src, dst)
    selected = _selected_names(dst, only)
    sources = _match_names(src, dst, src_ids, selected)

    rescaled, used_scales = _find_rescaled(src, dst, sources)
    for weight in rescaled:
        if dst.dtypes[weight] == _CODE:
            sources[dst_ids[dst.names[weight] + SCALE_SUFFIX]] = len(src.names) + sources[weight]

    # A tensor that no rank loads, such as a prediction layer, need not be in the source.
    unmatched = [name for name in selected if sources[dst_ids[name]] == UNMOVED]
    absent = [name for name in unmatched if dst_ids[name] in dst.held]
    if absent:
        raise PydistError(
            f"the source's model lacks {abbreviate(absent)}; {_HINT}{likely_cause(absent, src_ids)}"
        )
    if only is None:
        unused = set(src_ids.values()).difference(sources, used_scales)
        if unused:
            names = (src.names[tensor] for tensor in sorted(unused))
            raise PydistError(
                f"the destination's model lacks {abbreviate(names)}; "
                f"{_HINT}{likely_cause((), src_ids)}"
            )
    _check_shapes_and_casts(src, dst, sources, rescaled)
    return np.array(sources, np.int64)


def _source_ids_by_name(src: LayoutIndex, dst: LayoutIndex) -> Mapping[str, int]:
    """The source's tensors by name, and by the destination's name where only wrappers differ."""
    src_ids = src.catalog.ids
    if src_ids.keys() >= dst.catalog.ids.keys():
        return src_ids
    by_plain_name = {plain: src_ids[name] for name, plain in plain_names(src_ids).items()}
    by_dst_name = {
        name: by_plain_name[plain]
        for name, plain in plain_names(dst.catalog.ids).items()
        if plain in by_plain_name
    }
    return by_dst_name | src_ids


def _selected_names(dst: LayoutIndex, only: Sequence[str] | None) -> list[str]:
    """The destination's tensors that are to be moved. FP8 codes and their scales go together."""
    dst_ids = dst.catalog.ids
    if only is None:
        names = list(dst_ids)
    else:
        names = [name for pattern in only for name in dst.catalog.matching(pattern, "only")]
    if dst.scheme:
        names += [name + SCALE_SUFFIX for name in names if name + SCALE_SUFFIX in dst_ids]
        weights = [name.removesuffix(SCALE_SUFFIX) for name in names]
        names += [name for name in weights if name in dst_ids]
    return names


def _match_names(
    src: LayoutIndex, dst: LayoutIndex, src_ids: Mapping[str, int], selected: Sequence[str]
) -> list[int]:
    """For each destination tensor, the source tensor of the same name, or UNMOVED."""
    dst_ids = dst.catalog.ids
    sources = [UNMOVED] * len(dst.dtypes)
    for name in selected:
        if name not in src_ids:
            continue
        tensor = dst_ids[name]
        if sources[tensor] not in (UNMOVED, src_ids[name]):
            raise PydistError(
                f"the destination ties {name} to {src.names[sources[tensor]]}, "
                "but the source keeps them apart; choose one with only="
            )
        sources[tensor] = src_ids[name]
    return sources


def _has_scales(layout: LayoutIndex, tensor: int) -> bool:
    """Whether a tensor is block FP8 codes with scales beside them."""
    has_named_scales = layout.names[tensor] + SCALE_SUFFIX in layout.catalog.ids
    return bool(layout.scheme) and has_named_scales and bool(layout.dtypes[tensor] == _CODE)


def _find_rescaled(
    src: LayoutIndex, dst: LayoutIndex, sources: Sequence[int]
) -> tuple[set[int], set[int]]:
    """The destination's tensors that are quantised or dequantised, and the source's used scales."""
    rescaled: set[int] = set()
    used_scales: set[int] = set()
    if not src.scheme and not dst.scheme:
        return rescaled, used_scales
    for tensor, source in enumerate(sources):
        if source == UNMOVED:
            continue
        src_has_scales = _has_scales(src, source)
        dst_has_scales = _has_scales(dst, tensor)
        if src_has_scales and dst_has_scales:
            _check_schemes_agree(src, dst, tensor)
        elif src_has_scales and dtypes.NAMES[dst.dtypes[tensor]] in dtypes.CASTABLE:
            rescaled.add(tensor)
            used_scales.add(src.catalog.ids[src.names[source] + SCALE_SUFFIX])
        elif dst_has_scales and dtypes.NAMES[src.dtypes[source]] in dtypes.CASTABLE:
            rescaled.add(tensor)
    return rescaled, used_scales


def _check_schemes_agree(src: LayoutIndex, dst: LayoutIndex, tensor: int) -> None:
    """Refuse a tensor whose codes and scales cannot be taken over as they are."""
    assert src.scheme is not None
    assert dst.scheme is not None
    needs_rounded_scales = dst.scheme.power_of_two and not src.scheme.power_of_two
    if needs_rounded_scales or src.scheme.block != dst.scheme.block:
        raise PydistError(
            f"{dst.names[tensor]} is {src.scheme!r} in the source and {dst.scheme!r} in "
            "the destination; quantising twice loses more, so go through a plain layout"
        )


def _check_shapes_and_casts(
    src: LayoutIndex, dst: LayoutIndex, sources: Sequence[int], rescaled: Collection[int]
) -> None:
    src_shapes = list(src.catalog.shapes.values())
    src_dtypes = src.dtypes.tolist()
    dst_dtypes = dst.dtypes.tolist()
    for tensor, (name, shape) in enumerate(dst.catalog.shapes.items()):
        source = sources[tensor]
        if not 0 <= source < len(src_shapes):  # It is unmoved, or scales that are made.
            continue
        if src_shapes[source] != shape:
            raise PydistError(
                f"{name} has shape {src_shapes[source]} in the source's model "
                f"and {shape} in the destination's"
            )
        if tensor not in rescaled:
            src_dtype = dtypes.NAMES[src_dtypes[source]]
            dtypes.check_cast(name, src_dtype, dtypes.NAMES[dst_dtypes[tensor]])
