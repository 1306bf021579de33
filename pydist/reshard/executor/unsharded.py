"""Fills one rank's shard from whole tensors, in a dict or in mapped files. Nothing is sent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pydist.copy.flat.params import allocate_shard
from pydist.copy.paging import Pager, covered_bytes, spans_read
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.kinds.unsharded import Headers, Reading, read_as, whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.memo import remembered
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.planning.planner import Planner
from pydist.core.planning.schedule import Schedule, local_copies
from pydist.reshard.codecs.builtin import bind_once
from pydist.reshard.codecs.codec import prepare_in_process
from pydist.reshard.executor.program import private_program, private_routes
from pydist.reshard.executor.progress import progress_bar
from pydist.reshard.executor.read_ahead import ROUND_BYTES, ReadAhead
from pydist.reshard.executor.rounds import drive, rounds
from pydist.weights.binding.binding import Weights

WholeSource: TypeAlias = Callable[[Reading, Iterable[int]], tuple[Layout, dict[str, Tensor]]]
"""Gives a layout in which each of some ranks holds the whole model, and that layout's tensors."""

_PROGRESS_STEP_BYTES = 256 << 20
_COMPARED_BYTES = 32 << 20


def headers_of(tensors: Mapping[str, object]) -> Headers:
    """The shape and dtype of each tensor in a state dict. Other values are left out."""
    return {
        name: (tuple(tensor.shape), dtype_name(tensor.dtype))
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    }


def _exponent_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The block scales that are powers of two and were stored as exponents, a byte each."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.endswith(SCALE_SUFFIX) and tensor.dtype in (torch.uint8, torch.float8_e8m0fnu)
    }


def with_float_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with any scales that were stored as exponents widened."""
    widened = dict(tensors)
    for name, scale in _exponent_scales(tensors).items():
        widened[name] = scale.view(torch.float8_e8m0fnu).float()
    return widened


def source_of(
    full: Mapping[str, Tensor], reading: Reading, ranks: Iterable[int], pager: Pager | None = None
) -> tuple[Layout, dict[str, Tensor]]:
    """With `full` bound, this is the `WholeSource` of a dict of whole tensors.

    `pager` is given if those tensors have no contents until they are fetched.
    """
    tensors = {name: full[key] for name, key in reading.names.items()}
    if reading.widens_scales:
        with ExitStack() as fetched:
            if pager is not None:
                fetched.enter_context(pager.holding(_exponent_scales(tensors).values()))
            tensors = with_float_scales(tensors)
    layout = whole_layout(reading.model, headers_of(tensors), ranks)
    if pager is not None:
        _drop_twins(layout, tensors, pager)
    return layout, tensors


def _drop_twins(layout: Layout, tensors: dict[str, Tensor], pager: Pager) -> None:
    """Keep one of each set of tied tensors, once they have been found equal.

    Binding would compare them too, but at a time when they are not fetched.
    """
    for local in index_of(layout).shard(layout.ranks[0]).locals:
        names = [name for name in (local.name, *local.aliases) if name in tensors]
        for twin in names[1:]:
            pair = tensors[names[0]], tensors.pop(twin)
            if not have_same_bytes(*pair, pager):
                raise PydistError(f"{twin} differs from {names[0]}, to which it is tied")


def have_same_bytes(first: Tensor, second: Tensor, pager: Pager) -> bool:
    """Compare two contiguous tensors of a paged source, a part at a time."""
    if first.nbytes != second.nbytes:
        return False
    parts = (whole.view(-1).view(torch.uint8).split(_COMPARED_BYTES) for whole in (first, second))
    for first_part, second_part in zip(*parts, strict=True):
        with pager.holding([first_part, second_part]):
            if not first_part.equal(second_part):
                return False
    return True


class PreparedFill(NamedTuple):
    """A fill that has passed every check. Calling it writes the tensors, and returns them."""

    write: Callable[[], Mapping[str, Tensor]]
    nbytes: int
    """The bytes that it writes."""
    fetched_bytes: int
    """The bytes of a paged source that it has fetched already, and holds until it is called."""

    def __call__(self) -> Mapping[str, Tensor]:
        return self.write()


@remembered
def _fill_planner(layout: Layout, whole: Layout, only: Sequence[str] | None) -> Planner:
    planner = Planner(whole, [layout], None, only)
    planner.keeps_work = True
    return planner


def prepare_fill(
    source: WholeSource,
    reading: Reading,
    layout: Layout,
    rank: int,
    into: Weights | None,
    *,
    only: Sequence[str] | None = None,
    progress: bool | None = False,
    pager: Pager | None = None,
    spare_bytes: int = 0,
) -> PreparedFill:
    """Check everything, and return a function that fills a rank's tensors and returns them.

    That function reads only the bytes that the rank needs. With no `into`, the tensors are new.

    A paged source is fetched now if that takes no more than `spare_bytes`, so that a failure comes
    before any write. Otherwise it is fetched while it is copied.
    """
    index_of(layout).check_rank(rank)
    if reading.faults:
        raise PydistError(reading.faults[0])

    # Every rank of the layout holds the whole model, so each serves itself and nothing is sent.
    whole, tensors = source(reading, layout.ranks)
    planner = _fill_planner(layout, whole, only)
    work = planner.work(rank)
    if into is None:
        device = next(iter(tensors.values())).device
        is_partly_written = not work.is_full or len(work.dst.shard.untouched) > 0
        into = allocate_shard(work.dst.shard, device, chosen=work.dst.used, zeros=is_partly_written)
    run = replace(bind_once(planner, work, tensors, into), pager=pager)

    # With nothing to send, the rounds serve only as the steps of the progress bar and the pager.
    total_bytes, _, _ = work.traffic_bytes
    steps = max(ceil_div(total_bytes, _PROGRESS_STEP_BYTES), 1)
    fetched = np.empty((0, 2), np.int64)
    is_streamed = False
    if pager is not None:
        spans = spans_read(work.flows.kept[0].views, run.source)
        is_streamed = covered_bytes(spans) > spare_bytes
        if is_streamed:
            steps = ceil_div(covered_bytes(spans), ROUND_BYTES)
        else:
            fetched = spans
            pager.fetch(fetched)
    program = private_program(private_routes(work), Schedule(steps), Scratch(), run)
    with torch.inference_mode():
        prepare_in_process({rank: program.encoder.prepare(run)})

    def bytes_in(round_: int) -> int:
        return total_bytes * (round_ + 1) // steps - total_bytes * round_ // steps

    def fill() -> Mapping[str, Tensor]:
        with ExitStack() as cleanup, torch.inference_mode():
            carriers = []
            if pager is not None:
                cleanup.callback(pager.release, fetched)
            if pager is not None and is_streamed:
                by_round = [spans_read(views[0], run.source) for views in local_copies(work, steps)]
                carriers.append(cleanup.enter_context(closing(ReadAhead(pager, by_round))))
            advance = cleanup.enter_context(progress_bar("load", total_bytes, shown=progress))
            drive(rounds(program, carriers, run, on_round=lambda round_: advance(bytes_in(round_))))
            run.dst.write_back()
        return into if isinstance(into, Mapping) else run.dst.found

    return PreparedFill(fill, total_bytes, covered_bytes(fetched))


def shard_state_dict(full: Mapping[str, Tensor], layout: Layout, rank: int) -> dict[str, Tensor]:
    """A rank's local tensors, as new tensors, cut from whole ones.

    Args:
        full: Whole tensors, named as they are saved or as they are in a module.
        layout: Says how to cut, fuse and cast them.
        rank: One of its ranks.

    Raises:
        PydistError: A tensor is missing or has another shape.

    Example:
        >>> model = pydist.ModelSpec.from_shapes({"w": (4,)})
        >>> layout = pydist.TorchLayout(model=model, dp=2, fsdp=True)
        >>> pydist.shard_state_dict({"w": torch.arange(4.0)}, layout, 1)
        {'w': tensor([2., 3.])}
    """
    reading = read_as(layout, headers_of(full), None, prefer_live=True)
    fill = prepare_fill(partial(source_of, full), reading, layout, rank, None)
    return dict(fill())
