"""The `MegatronLayout` of a live model, from what each rank has read off its own part."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from pydist.core.errors import PydistError, explain, some
from pydist.core.geometry.views import row_major
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.engines.megatron_settings import require_same_function  # noqa: F401  # SHIM
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.piece import Piece
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec


class Place(NamedTuple):
    """A rank's coordinates. Those of data and context parallelism do not matter to weights."""

    pp: int
    tp: int
    ep: int
    etp: int


class Stage(NamedTuple):
    """Equal on the ranks of a pipeline stage."""

    sizes: Place
    layers: tuple[int, ...]
    """Of each model chunk."""
    padded_vocab: int | None
    has_fused_norms: bool
    grouped_experts: bool
    glu_interleave: int | None
    dtypes: tuple[tuple[str, str], ...]
    """Of its commonest tensors as "", and of others by their own names."""


def _in_order(places: Mapping[int, Place], sizes: Place) -> list[int]:
    """Whatever order Megatron was given, ranks with equal coordinates hold the same."""
    width, alike = len(places) // sizes.pp, dict[Place, list[int]]()
    for rank, place in sorted(places.items(), reverse=True):
        alike.setdefault(place, []).append(rank)
    wanted = [
        Place(stage, at % sizes.tp, at // sizes.etp % sizes.ep, at % sizes.etp)
        for stage in range(sizes.pp)
        for at in range(width)
    ]
    if Counter(wanted) != Counter(places.values()):
        raise PydistError(
            f"the {len(places)} ranks here are not a whole Megatron model of {sizes._asdict()}, or "
            "its experts' groups do not begin where its tensor-parallel groups do"
        )
    return [alike[place].pop() for place in wanted]


def layout_of_stages(model: ModelSpec, parts: Mapping[int, tuple[Place, Stage]]) -> MegatronLayout:
    stages = {place.pp: stage for place, stage in parts.values()}
    first, every = next(iter(stages.values())), [stages[pp] for pp in sorted(stages)]
    sizes, ranks = first.sizes, _in_order({r: part[0] for r, part in parts.items()}, first.sizes)
    try:
        layout = MegatronLayout(
            model=model,
            dp=len(ranks) // (sizes.pp * sizes.tp),
            tp=sizes.tp,
            pp=sizes.pp,
            vpp=len(first.layers),
            ep=sizes.ep,
            etp=sizes.etp
            if isinstance(model.structure, Decoder) and model.structure.experts
            else None,
            stages=[stage.layers[chunk] for chunk in range(len(first.layers)) for stage in every],
            padded_vocab=next((x.padded_vocab for x in every if x.padded_vocab), None),
            layer_spec="te" if any(stage.has_fused_norms for stage in every) else "local",
            grouped_experts=any(stage.grouped_experts for stage in every),
            glu_interleave=first.glu_interleave,
            ranks=ranks,
        )
    except ValidationError as error:
        raise PydistError(f"the Megatron model does not fit its config: {explain(error)}") from None
    return _with_dtypes(layout, parts)


def _with_dtypes(
    layout: MegatronLayout, parts: Mapping[int, tuple[Place, Stage]]
) -> MegatronLayout:
    wanted: dict[str, str] = {}
    for stage, rank in {stage: rank for rank, (_, stage) in parts.items()}.items():
        live = dict(stage.dtypes)
        wanted |= {x.tensor: live.get(x.local, live[""]) for x in layout.pieces(rank) if x.tensor}
    dtype, dtypes = dtype_options(layout.model, wanted)
    return layout.model_copy(update={"dtype": dtype, "dtypes": dtypes or None})


def _placed_alike(a: Piece, b: Piece) -> int:
    """How many elements of one tensor both put in the same places of one local tensor."""
    low = np.maximum(a.start, b.start)
    shape = np.maximum(np.minimum(np.add(a.start, a.shape), np.add(b.start, b.shape)) - low, 0)
    ours, theirs = (np.array(x.strides or row_major(x.shape)) for x in (a, b))
    gap = a.offset + (low - a.start) @ ours - b.offset - (low - b.start) @ theirs
    return 0 if gap or ((ours != theirs) & (shape > 1)).any() else int(shape.prod())


def require_same_places(given: Layout, live: Layout, rank: int) -> None:
    """However each is cut into pieces. Tensors that they store in other forms are not compared."""
    ours, theirs = (x.pieces(rank) if rank in x.ranks else () for x in (live, given))
    shapes = dict(given.model.shapes.items() & live.model.shapes.items())
    placed = defaultdict[tuple[str | None, str], list[Piece]](list)
    for piece in ours:
        placed[piece.tensor, piece.local].append(piece)
    names = {
        piece.local
        for piece in theirs
        if piece.tensor in shapes
        if sum(_placed_alike(piece, other) for other in placed[piece.tensor, piece.local])
        < math.prod(piece.shape)
    }
    if names:
        raise PydistError(
            f"layout= contradicts the Megatron model, whose {some(sorted(names), 3)} on rank "
            f"{rank} lie otherwise; leave it out, and give model="
        )
