"""The `MegatronLayout` of a live model, from what each rank has read off its own part."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from pydantic import ValidationError

from pydist.core.errors import PydistError, abbreviate, explain
from pydist.core.geometry.views import row_major
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.piece import Piece
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import ModelSpec


class MegatronCoordinates(NamedTuple):
    """A rank's position along each axis of parallelism, or the sizes of those axes.

    Data and context parallelism are left out, since they do not matter to weights.
    """

    pp: int
    tp: int
    ep: int
    etp: int


class MegatronStage(NamedTuple):
    """What a rank has read off its model. It is equal on the ranks of a pipeline stage."""

    sizes: MegatronCoordinates
    layers: tuple[int, ...]
    """The number of layers in each model chunk."""
    padded_vocab: int | None
    has_fused_norms: bool
    grouped_experts: bool
    glu_interleave: int | None
    dtypes: tuple[tuple[str, str], ...]
    """Pairs of name and dtype. The name "" has the commonest dtype, and others the exceptions."""


_RankParts: TypeAlias = Mapping[int, tuple[MegatronCoordinates, MegatronStage]]


def _ranks_in_layout_order(parts: _RankParts, sizes: MegatronCoordinates) -> list[int]:
    """The ranks, in the order of a `MegatronLayout`'s grid.

    Whatever order Megatron was given, ranks with equal coordinates hold the same weights.
    """
    ranks_at: dict[MegatronCoordinates, list[int]] = {}
    for rank in sorted(parts, reverse=True):  # They are popped from the end, the lowest first.
        coordinates, _ = parts[rank]
        ranks_at.setdefault(coordinates, []).append(rank)

    grid = []
    for stage in range(sizes.pp):
        for position in range(len(parts) // sizes.pp):
            etp_group, etp = divmod(position, sizes.etp)
            grid.append(MegatronCoordinates(stage, position % sizes.tp, etp_group % sizes.ep, etp))
    if Counter(grid) != Counter(coordinates for coordinates, _ in parts.values()):
        raise PydistError(
            f"the {len(parts)} ranks here are not a whole Megatron model of {sizes._asdict()}, or "
            "its experts' groups do not begin where its tensor-parallel groups do"
        )
    return [ranks_at[coordinates].pop() for coordinates in grid]


def layout_of_stages(model: ModelSpec, parts: _RankParts) -> MegatronLayout:
    """The layout of a live model, given each rank's coordinates and what it has read."""
    by_number = {coordinates.pp: stage for coordinates, stage in parts.values()}
    stages = [by_number[number] for number in sorted(by_number)]
    sample = next(iter(by_number.values()))  # For what is the same on every stage.
    sizes = sample.sizes
    ranks = _ranks_in_layout_order(parts, sizes)
    chunk_count = len(sample.layers)
    has_experts = isinstance(model.structure, Decoder) and model.structure.experts
    try:
        layout = MegatronLayout(
            model=model,
            dp=len(ranks) // (sizes.pp * sizes.tp),
            tp=sizes.tp,
            pp=sizes.pp,
            vpp=chunk_count,
            ep=sizes.ep,
            etp=sizes.etp if has_experts else None,
            stages=[stage.layers[chunk] for chunk in range(chunk_count) for stage in stages],
            # A stage without an embedding, a norm or an expert cannot tell these three.
            padded_vocab=next((stage.padded_vocab for stage in stages if stage.padded_vocab), None),
            layer_spec="te" if any(stage.has_fused_norms for stage in stages) else "local",
            grouped_experts=any(stage.grouped_experts for stage in stages),
            glu_interleave=sample.glu_interleave,
            ranks=ranks,
        )
    except ValidationError as error:
        raise PydistError(f"the Megatron model does not fit its config: {explain(error)}") from None
    return _with_live_dtypes(layout, parts)


def _with_live_dtypes(layout: MegatronLayout, parts: _RankParts) -> MegatronLayout:
    """The layout with the dtypes that the live parameters have."""
    one_rank_of = {stage: rank for rank, (_, stage) in parts.items()}
    wanted: dict[str, str] = {}
    for stage, rank in one_rank_of.items():
        live_dtypes = dict(stage.dtypes)
        for piece in layout.pieces(rank):
            if piece.tensor:
                wanted[piece.tensor] = live_dtypes.get(piece.local, live_dtypes[""])
    dtype, dtypes = dtype_options(layout.model, wanted)
    return layout.model_copy(update={"dtype": dtype, "dtypes": dtypes or None})


def _elements_placed_alike(first: Piece, second: Piece) -> int:
    """How many elements of one tensor two pieces put in the same places of one local tensor."""
    low = np.maximum(first.start, second.start)
    high = np.minimum(np.add(first.start, first.shape), np.add(second.start, second.shape))
    overlap = np.maximum(high - low, 0)

    # Both must put the corner of the overlap in one place, and step alike from there.
    first_strides = np.array(first.strides or row_major(first.shape))
    second_strides = np.array(second.strides or row_major(second.shape))
    first_offset = first.offset + (low - first.start) @ first_strides
    second_offset = second.offset + (low - second.start) @ second_strides
    if first_offset != second_offset or ((first_strides != second_strides) & (overlap > 1)).any():
        return 0
    return int(overlap.prod())


def require_same_places(given: Layout, live: Layout, rank: int) -> None:
    """Refuse a given layout that puts any of a rank's elements elsewhere than the live one does.

    The two may be cut into different pieces. Tensors that they store in different forms are not
    compared.
    """
    live_pieces = live.pieces(rank) if rank in live.ranks else ()
    given_pieces = given.pieces(rank) if rank in given.ranks else ()
    comparable = {name for name, _ in given.model.shapes.items() & live.model.shapes.items()}
    live_by_tensor = defaultdict[tuple[str | None, str], list[Piece]](list)
    for piece in live_pieces:
        live_by_tensor[piece.tensor, piece.local].append(piece)

    contradicted = set()
    for piece in given_pieces:
        if piece.tensor not in comparable:
            continue
        others = live_by_tensor[piece.tensor, piece.local]
        agreeing = sum(_elements_placed_alike(piece, other) for other in others)
        if agreeing < math.prod(piece.shape):
            contradicted.add(piece.local)
    if contradicted:
        raise PydistError(
            f"layout= contradicts the Megatron model, whose {abbreviate(sorted(contradicted), 3)} "
            f"on rank {rank} lie otherwise; leave it out, and give model="
        )
