"""The rows that pad Megatron's vocabulary. They belong to no logical tensor, and yet are trained.

They take part in the softmax of the loss, so a run that lost them would not go on as it was. Each
stretch is saved with its place in the padded whole, and so fits any tensor parallelism. As in
Megatron's own checkpoints, rows that only the new layout has start as zeros.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from pydist.checkpoint.state.modules import Placed
from pydist.checkpoint.state.saved import Saved
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.weights.binding.expected import local_tensor

_AT = " from "
"""In a stretch's key, it comes between the logical tensor and the place in the flat whole."""


def _by_local_place(layout: Layout, rank: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of any layout's padding, by keys that hold only in that layout."""
    index = index_of(layout)
    if not index.holds(rank):
        return {}
    shard = index.shard(rank)
    pieces = shard.pieces[shard.pieces.tensor == PADDING]
    columns = (pieces.local, pieces.offset, pieces.shape, pieces.strides)
    views = {}
    for local, offset, shape, strides in zip(*(x.tolist() for x in columns), strict=True):
        name = shard.locals[local].name
        if name in tensors:
            flat = local_tensor(tensors[name]).detach().view(-1)
            views[f"{name} {offset} {shape}"] = flat[offset:].as_strided(shape, strides)
    return views


def _by_whole_place(
    placed: Placed, tensors: Mapping[str, Tensor], firsts: Mapping[str, int]
) -> dict[str, Tensor]:
    """Flat views of the padding of Megatron's vocabulary. Any other layout has none."""
    layout, pieces = placed.layout, placed.shard.pieces
    if not isinstance(layout, MegatronLayout):
        return {}
    views = {}
    for number in sorted(set(pieces.local[pieces.tensor == PADDING].tolist())):
        local = placed.shard.locals[number]
        if local.name not in tensors:
            continue
        (logical,) = placed.logical[number]
        start = placed.rank % layout.tp * math.prod(local.shape) + firsts.get(local.name, 0)
        unpadded = max(math.prod(layout.model.shapes[logical]) - start, 0)
        flat = local_tensor(tensors[local.name]).detach().view(-1)
        views[f"{logical}{_AT}{start + unpadded}"] = flat[unpadded:]
    return views


def trained_padding(
    placed: Placed, layout: Layout, tensors: Mapping[str, Tensor], firsts: Mapping[str, int]
) -> dict[str, Tensor]:
    """The padding that is not all zeros, in a module's weights or in one of their moments.

    Args:
        placed: The module.
        layout: That of `tensors`.
        tensors: By the names of the module's local tensors.
        firsts: Where each begins in its flat parameter, if replicas divide it among them.
    """
    views = _by_whole_place(placed, tensors, firsts)
    views = views or _by_local_place(layout, placed.rank, tensors)
    return {key: view for key, view in views.items() if view.any()}


class SavedPadding:
    """Reads a saved state's padding, once a tensor turns out to have any."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._by_rank: dict[int, Mapping[Path, Mapping[str, Tensor]]] = {}

    def of_rank(self, rank: int) -> Mapping[Path, Mapping[str, Tensor]]:
        if rank not in self._by_rank:
            self._by_rank[rank] = self._saved.padding(rank)
        return self._by_rank[rank]

    def writes(
        self,
        folder: Path,
        placed: Placed,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        firsts: Mapping[str, int],
        *,
        is_same: bool,
    ) -> Iterator[Callable[[], object]]:
        """They must follow the fill of `tensors` from `folder`, which zeroes the padding."""
        if is_same and (own := self.of_rank(placed.rank).get(folder)):
            for key, view in _by_local_place(layout, placed.rank, tensors).items():
                if key in own:
                    yield partial(view.copy_, own[key])

        views = _by_whole_place(placed, tensors, firsts)
        if not views:
            return
        stretches: dict[str, Tensor] = {}
        for rank in range(self._saved.size):
            stretches |= self.of_rank(rank).get(folder, {})
        if not is_same and any(_AT not in key for key in stretches):
            logging.getLogger("pydist").warning(
                "%s does not say where its padding was, so in this layout that is zeros", folder
            )
        for key, view in views.items():
            yield from _overlaps(key, view, stretches)


def _overlaps(
    key: str, view: Tensor, stretches: Mapping[str, Tensor]
) -> Iterator[Callable[[], object]]:
    logical, _, text = key.rpartition(_AT)
    start = int(text)
    for saved_key, stretch in stretches.items():
        saved_logical, _, text = saved_key.rpartition(_AT)
        if saved_logical != logical:
            continue
        saved_start = int(text)
        first = max(start, saved_start)
        end = min(start + len(view), saved_start + len(stretch))
        if first < end:
            source = stretch[first - saved_start : end - saved_start]
            yield partial(view[first - start : end - start].copy_, source)
