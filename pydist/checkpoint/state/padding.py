"""Saves and restores the rows that pad Megatron's vocabulary.

Those rows belong to no logical tensor, and yet are trained: they take part in the softmax of the
loss, so a run that lost them would not go on as it was. Each *range* of them is saved under a key
that has its position in the flat, padded tensor, and so fits any tensor parallelism. As in
Megatron's own checkpoints, rows that only the new layout has start as zeros.

The padding of any other layout is saved by its position in the local tensor, and is restored only
in the same layout.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from pydist.checkpoint.state.entries.state_dicts import DeferredWrite
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.checkpoint.state.saved import SavedState
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.integrations.torch.dtensor import local_tensor

_RANGE_SEPARATOR = " from "
"""In a range's key, it comes between the logical tensor's name and the range's first element."""


class ModuleTensors(NamedTuple):
    """A module's weights on this rank, or one of their moments."""

    module: ModuleEntry
    layout: Layout
    """The layout of `tensors`. That of a moment may differ from the module's."""
    tensors: Mapping[str, Tensor]
    """By the names of the module's local tensors."""
    flat_offsets: Mapping[str, int]
    """Where each begins in its flat parameter, if replicas divide it among them."""


def _views_by_local_position(padded: ModuleTensors) -> dict[str, Tensor]:
    """Views of any layout's padding, by keys that hold only in that layout."""
    index = index_of(padded.layout)
    rank = padded.module.rank
    if not index.holds(rank):
        return {}
    shard = index.shard(rank)
    pieces = shard.pieces[shard.pieces.tensor == PADDING]
    rows = zip(
        pieces.local.tolist(),
        pieces.offset.tolist(),
        pieces.shape.tolist(),
        pieces.strides.tolist(),
        strict=True,
    )
    views = {}
    for local_index, offset, shape, strides in rows:
        name = shard.locals[local_index].name
        if name in padded.tensors:
            flat = local_tensor(padded.tensors[name]).detach().view(-1)
            views[f"{name} {offset} {shape}"] = flat[offset:].as_strided(shape, strides)
    return views


def _vocabulary_ranges(padded: ModuleTensors) -> dict[str, Tensor]:
    """Flat views of the padding of Megatron's vocabulary. Any other layout has none."""
    module = padded.module
    layout = module.layout
    if not isinstance(layout, MegatronLayout):
        return {}
    pieces = module.shard.pieces
    tp_rank = module.rank % layout.tp
    ranges = {}
    for local_index in sorted(set(pieces.local[pieces.tensor == PADDING].tolist())):
        local = module.shard.locals[local_index]
        if local.name not in padded.tensors:
            continue
        (logical_name,) = module.logical_names[local_index]
        # Where this rank's tensor begins in the padded whole, and how much of it is vocabulary.
        start = tp_rank * math.prod(local.shape) + padded.flat_offsets.get(local.name, 0)
        unpadded_numel = max(math.prod(layout.model.shapes[logical_name]) - start, 0)
        flat = local_tensor(padded.tensors[local.name]).detach().view(-1)
        key = f"{logical_name}{_RANGE_SEPARATOR}{start + unpadded_numel}"
        ranges[key] = flat[unpadded_numel:]
    return ranges


def trained_padding(padded: ModuleTensors) -> dict[str, Tensor]:
    """The padding that is not all zeros, and so must be saved."""
    views = _vocabulary_ranges(padded) or _views_by_local_position(padded)
    return {key: view for key, view in views.items() if view.any()}


class SavedPadding:
    """The padding in a saved state. Each rank's file is read only once a tensor needs it."""

    def __init__(self, saved: SavedState) -> None:
        self._saved = saved
        self._by_rank: dict[int, Mapping[StoredPath, Mapping[str, Tensor]]] = {}

    def _saved_by(self, rank: int, folder: StoredPath) -> Mapping[str, Tensor]:
        if rank not in self._by_rank:
            self._by_rank[rank] = self._saved.padding(rank)
        return self._by_rank[rank].get(folder, {})

    def writes(
        self, folder: StoredPath, padded: ModuleTensors, *, is_same_layout: bool
    ) -> Iterator[DeferredWrite]:
        """The writes that restore the padding of tensors that are loaded from `folder`.

        They must follow that load, which zeroes the padding.
        """
        own_padding = self._saved_by(padded.module.rank, folder) if is_same_layout else {}
        if own_padding:
            for key, view in _views_by_local_position(padded).items():
                if key in own_padding:
                    yield partial(view.copy_, own_padding[key])

        live_ranges = _vocabulary_ranges(padded)
        if not live_ranges:
            return
        saved_ranges: dict[str, Tensor] = {}
        for rank in range(self._saved.size):
            saved_ranges |= self._saved_by(rank, folder)
        if not is_same_layout and any(_RANGE_SEPARATOR not in key for key in saved_ranges):
            logging.getLogger("pydist").warning(
                "%s does not say where its padding was, so in this layout that is zeros", folder
            )
        for key, view in live_ranges.items():
            yield from _overlap_writes(key, view, saved_ranges)


def _overlap_writes(
    key: str, view: Tensor, saved_ranges: Mapping[str, Tensor]
) -> Iterator[DeferredWrite]:
    """The writes that fill one live range from the saved ranges that overlap it."""
    name, _, start_text = key.rpartition(_RANGE_SEPARATOR)
    start = int(start_text)
    for saved_key, saved_range in saved_ranges.items():
        saved_name, _, saved_start_text = saved_key.rpartition(_RANGE_SEPARATOR)
        if saved_name != name:
            continue
        saved_start = int(saved_start_text)
        begin = max(start, saved_start)
        end = min(start + len(view), saved_start + len(saved_range))
        if begin < end:
            source = saved_range[begin - saved_start : end - saved_start]
            destination = view[begin - start : end - start]
            yield partial(destination.copy_, source)
