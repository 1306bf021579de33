"""Fills one rank's shard from whole tensors, in a dict or in mapped files. Nothing is sent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from pydist.copy.flat.params import allocate_shard
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.kinds.unsharded import Headers, Reading, read_as, whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.planning.planner import Planner
from pydist.core.planning.schedule import Schedule
from pydist.reshard.codecs.builtin import bind_once
from pydist.reshard.codecs.codec import prepare_in_process
from pydist.reshard.executor.program import private_program, private_routes
from pydist.reshard.executor.progress import progress_bar
from pydist.reshard.executor.rounds import drive, rounds
from pydist.weights.binding.binding import Weights

WholeSource: TypeAlias = Callable[[Reading, Iterable[int]], tuple[Layout, dict[str, Tensor]]]
"""Gives a layout in which each of some ranks holds the whole model, and that layout's tensors."""

_PROGRESS_STEP_BYTES = 256 << 20


def headers_of(tensors: Mapping[str, object]) -> Headers:
    """The shape and dtype of each tensor in a state dict. Other values are left out."""
    return {
        name: (tuple(tensor.shape), dtype_name(tensor.dtype))
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    }


def with_float_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Widen block scales that are powers of two and were stored as exponents, a byte each."""
    widened = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(SCALE_SUFFIX) and tensor.dtype in (torch.uint8, torch.float8_e8m0fnu):
            widened[name] = tensor.view(torch.float8_e8m0fnu).float()
    return widened


def source_of(
    full: Mapping[str, Tensor], reading: Reading, ranks: Iterable[int]
) -> tuple[Layout, dict[str, Tensor]]:
    """With `full` bound, this is the `WholeSource` of a dict of whole tensors."""
    tensors = {name: full[key] for name, key in reading.names.items()}
    if reading.widens_scales:
        tensors = with_float_scales(tensors)
    return whole_layout(reading.model, headers_of(tensors), ranks), tensors


def prepare_fill(
    source: WholeSource,
    reading: Reading,
    layout: Layout,
    rank: int,
    into: Weights | None,
    *,
    only: Sequence[str] | None = None,
    progress: bool = False,
) -> Callable[[], Mapping[str, Tensor]]:
    """Check everything, and return a function that fills a rank's tensors and returns them.

    That function reads only the bytes that the rank needs. With no `into`, the tensors are new.
    """
    index_of(layout).check_rank(rank)
    if reading.faults:
        raise PydistError(reading.faults[0])

    # Every rank of the layout holds the whole model, so each serves itself and nothing is sent.
    whole, tensors = source(reading, layout.ranks)
    planner = Planner(whole, [layout], None, only)
    work = planner.work(rank)
    if into is None:
        device = next(iter(tensors.values())).device
        is_partly_written = not work.is_full or len(work.dst.shard.untouched) > 0
        into = allocate_shard(work.dst.shard, device, chosen=work.dst.used, zeros=is_partly_written)
    run = bind_once(planner, work, tensors, into)

    # With nothing to send, the rounds serve only as the steps of the progress bar.
    total_bytes, _, _ = work.traffic_bytes
    steps = max(ceil_div(total_bytes, _PROGRESS_STEP_BYTES), 1)
    program = private_program(private_routes(work), Schedule(steps), Scratch(), run)
    with torch.inference_mode():
        prepare_in_process({rank: program.encoder.prepare(run)})

    def bytes_in(round_: int) -> int:
        return total_bytes * (round_ + 1) // steps - total_bytes * round_ // steps

    def fill() -> Mapping[str, Tensor]:
        with torch.inference_mode(), progress_bar("load", total_bytes, shown=progress) as advance:
            drive(rounds(program, (), run, on_round=lambda round_: advance(bytes_in(round_))))
            run.dst.write_back()
        return into if isinstance(into, Mapping) else run.dst.found

    return fill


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
