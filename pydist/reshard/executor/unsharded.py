"""Feeds one rank from whole tensors, in a dict or in mapped files. Nothing is sent."""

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
from pydist.core.models.block_fp8 import SCALE
from pydist.core.planning.pace import Pace
from pydist.core.planning.planner import Planner
from pydist.reshard.codecs.codec import prepare_here
from pydist.reshard.codecs.run_tensors import RunTensors
from pydist.reshard.executor.program import private_program, private_routes
from pydist.reshard.executor.progress import progress_bar
from pydist.reshard.executor.rounds import drive, rounds
from pydist.weights.binding.binding import Weights, bind

Source: TypeAlias = Callable[[Reading, Iterable[int]], tuple[Layout, dict[str, Tensor]]]

_PROGRESS_STEP_BYTES = 256 << 20


def headers_of(tensors: Mapping[str, object]) -> Headers:
    return {
        name: (tuple(tensor.shape), dtype_name(tensor.dtype))
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    }


def with_float_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Block scales that are powers of two may be stored as their exponents, a byte each."""
    exponents = (torch.uint8, torch.float8_e8m0fnu)
    return {
        name: x.view(exponents[1]).float() if name.endswith(SCALE) and x.dtype in exponents else x
        for name, x in tensors.items()
    }


def source_of(
    full: Mapping[str, Tensor], reading: Reading, ranks: Iterable[int]
) -> tuple[Layout, dict[str, Tensor]]:
    tensors = {name: full[key] for name, key in reading.names.items()}
    tensors = with_float_scales(tensors) if reading.widens_scales else tensors
    return whole_layout(reading.model, headers_of(tensors), ranks), tensors


def prepare_fill(
    source: Source,
    reading: Reading,
    layout: Layout,
    rank: int,
    into: Weights | None,
    *,
    only: Sequence[str] | None = None,
    progress: bool = False,
) -> Callable[[], Mapping[str, Tensor]]:
    """Checks everything. The result writes a rank's tensors, touching only the bytes they need."""
    index_of(layout).check_rank(rank)
    for fault in reading.faults:
        raise PydistError(fault)
    # Every rank of the layout holds the whole model, so each serves itself and nothing is sent.
    whole, tensors = source(reading, layout.ranks)
    work = Planner(whole, [layout], None, only).work(rank)
    if into is None:
        device = next(iter(tensors.values())).device
        zeros = not work.is_full or len(work.dst.shard.untouched) > 0
        into = allocate_shard(work.dst.shard, device, chosen=work.dst.used, zeros=zeros)
    run = RunTensors(work, *bind(work, tensors, into))
    total = work.traffic_bytes[0]
    pace = Pace(max(ceil_div(total, _PROGRESS_STEP_BYTES), 1))
    program = private_program(private_routes(work), pace, Scratch(), run)
    with torch.inference_mode():
        prepare_here({rank: program.encoding.prepare(run)})

    def fill() -> Mapping[str, Tensor]:
        bounds = [total * round_ // pace.rounds for round_ in range(pace.rounds + 1)]
        with torch.inference_mode(), progress_bar("load", total, shown=progress) as advance:
            drive(rounds(program, (), run, lambda done: advance(bounds[done + 1] - bounds[done])))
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
    return dict(prepare_fill(partial(source_of, full), reading, layout, rank, None)())
