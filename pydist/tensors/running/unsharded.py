"""Feeds one rank from whole tensors, in a dict or in mapped files. Nothing is sent."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.geometry.partition import ceil_div
from pydist.core.layouts.kinds.unsharded import whole_layout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, recognise
from pydist.core.planning.plan import plan_reshard, planner_of
from pydist.core.planning.schedule import Pace, streams_of
from pydist.tensors.buffers.params import allocate_shard
from pydist.tensors.copying.copier import Scratch
from pydist.tensors.running.program import RunTensors, private_program
from pydist.tensors.running.progress import progress_bar
from pydist.tensors.running.rounds import drive, rounds
from pydist.tensors.weights.binding import Weights, bind

_PROGRESS_STEP_BYTES = 256 << 20


def fill_from_whole(
    full: Mapping[str, Tensor],
    layout: Layout,
    rank: int,
    into: Weights | None,
    *,
    only: str | Iterable[str] | None = None,
    progress: bool = False,
) -> Mapping[str, Tensor]:
    """Write a rank's tensors from whole ones, touching only the bytes that it needs."""
    index_of(layout).check_rank(rank)
    names = recognise(layout.model, [k for k, value in full.items() if isinstance(value, Tensor)])
    tensors = {name: full[key] for name, key in names.items()}
    if (absent := absent_tensors(layout.model, tensors)) and (only is None or not tensors):
        unknown = some(sorted(full.keys() - names.values()), 3)
        instead = f"; it has {unknown}, which the model lacks, so the names may differ"
        raise PydistError(f"the source lacks {some(absent)}{instead if unknown else ''}")
    kinds = {name: (tuple(t.shape), dtype_name(t.dtype)) for name, t in tensors.items()}
    # Every rank of the layout holds the whole tensors, so each serves itself and nothing is sent.
    whole = whole_layout(layout.model, kinds, layout.ranks)
    work = planner_of(plan_reshard(whole, layout, only=only)).work(rank)
    if into is None:
        device = next(iter(tensors.values())).device
        into = allocate_shard(work.dst.shard, device, chosen=work.dst.used, zeros=not work.is_full)
    run = RunTensors(*bind(work, tensors, into))
    total = int(work.dst.kept.nbytes.sum())
    pace = Pace.of([])._replace(rounds=max(ceil_div(total, _PROGRESS_STEP_BYTES), 1))
    program = private_program(work, streams_of(work), pace, Scratch(), run)
    with torch.inference_mode(), progress_bar("load", total, shown=progress) as advance:
        bounds = [total * round_ // pace.rounds for round_ in range(pace.rounds + 1)]
        drive(rounds(program, (), run, lambda done: advance(bounds[done + 1] - bounds[done])))
    return into if isinstance(into, Mapping) else run.dst.found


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
    return dict(fill_from_whole(full, layout, rank, None))
