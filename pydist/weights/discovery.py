"""Reads a layout off a live model: from its tensors' placements, or from what its loader does.

Each rank describes its own part, and the ranks exchange those descriptions. Many ranks have equal
ones, so a ballot first collects the distinct descriptions, and then each rank tells the others only
which of them is its own.
"""

import weakref
from collections.abc import Iterable, Sequence
from hashlib import sha256

from torch import nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING
from pydist.core.job.messages import Ballot
from pydist.core.layouts.kinds.live import (
    LiveEntry,
    live_layout,
    merge_entries,
    stored_model_of,
    with_live_form,
)
from pydist.core.layouts.kinds.traced import ShardMetadata, with_codes
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.names import SkipPatterns
from pydist.core.models.quantized import quantized_like
from pydist.core.models.spec import ModelSpec, catalog_of, model_without
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.layout import megatron_layout
from pydist.shell.collective import Collective, collective
from pydist.shell.connection import ranks_in_connections
from pydist.shell.groups import GroupLike
from pydist.shell.identity import get_global_rank, get_world_size
from pydist.weights.binding.binding import Weights
from pydist.weights.describing import RankDescription, describe
from pydist.weights.tracing.loaders import Loader, trace
from pydist.weights.tracing.shards import layout_of_shards

_own_ranks: dict[int, int] = {}
"""This process's rank in each layout that was read off its weights, by the layout's id."""


def discover_layout(
    channel: Collective,
    weights: Weights | Sequence[nn.Module] | None,
    model: ModelSpec | None,
    skip: SkipPatterns,
) -> Layout:
    """The work of `layout_of`. Collective. `model` may lack the parameters that `skip` matches."""
    description = RankDescription()
    with channel.all_or_raise() as ballot:
        weights = megatron.as_one_module(weights)
        megatron_module = megatron.to_be_read(weights, model)
        if megatron_module:
            ballot.vote("megatron", True)
        elif weights is not None:
            description = describe(weights, model)
        if description.entries:
            ballot.vote("entries", description.entries)
            ballot.vote("unsure", description.unsure)
        if description.config_json:
            ballot.vote("config", description.config_json)

    if ballot.values("megatron", bool):
        with channel.all_or_raise():
            if model is None:
                raise PydistError(megatron.NEEDS_MODEL)
        layout = megatron_layout(channel, megatron_module, model, skip)
    else:
        layout = _layout_of_placements(channel, ballot, description, model, skip)
    _remember_own_rank(layout, channel.rank)
    return layout


def _layout_of_placements(
    channel: Collective,
    ballot: Ballot,
    description: RankDescription,
    model: ModelSpec | None,
    skip: SkipPatterns,
) -> Layout:
    """The layout of DTensors and plain tensors, once every rank has voted its description."""
    # Ranks of one pipeline stage have the same table of entries, and differ in their coordinates.
    tables = ballot.values("entries", tuple[LiveEntry, ...])
    if not tables:
        raise PydistError("no rank has any tensor")
    own_position = []
    if description.entries:
        own_position.append((tables.index(description.entries), description.coordinates))
    positions = channel.gather(own_position, list[tuple[int, tuple[int, ...]]])
    position_by_rank = {rank: position[0] for rank, position in enumerate(positions) if position}

    entries = merge_entries(tables)
    if model is None:
        configs = ballot.values("config", str)
        config_json = configs[0] if configs else None
        model = stored_model_of(entries).model_copy(update={"config_json": config_json})
    unsure = set().union(*ballot.values("unsure", set[str]))
    model = with_live_form(model, entries, unsure)
    if skip.patterns:
        tables = [_with_skipped_optional(table, skip) for table in tables]
    return live_layout(position_by_rank, tables, model)


def _with_skipped_optional(table: Sequence[LiveEntry], skip: SkipPatterns) -> tuple[LiveEntry, ...]:
    """Mark each skipped parameter as a buffer, which is dropped if the model lacks it."""
    return tuple(
        entry._replace(is_parameter=False) if skip.matches(entry.name) else entry for entry in table
    )


def trace_layout(
    weights: Weights | None,
    load: Loader | None,
    *,
    model: ModelSpec,
    group: GroupLike | None = None,
    skip: str | Iterable[str] = (),
) -> Layout:
    """The layout that a model's own loader would give its weights. Collective.

    The loader is run once on tensors that have no values. It reads no file and moves no data, and
    the weights stay as they are.

    Args:
        weights: A module or a mapping of tensors, which may be on meta. None on a rank that holds
            nothing.
        load: Takes an iterable of (name, whole tensor) and copies them into `weights`, as
            vLLM's `model.load_weights` does.
        model: The checkpoint's tensors, as `read_model` gives them.
        group: By default the default process group.
        skip: Shell-style patterns of tensors to leave out of the layout and of its model.

    Raises:
        PydistError: The loader does more to a tensor than move and cast it. The message names
            the tensor and the operation.
        RankError: Another rank failed.

    Example:
        >>> weights = {"qk": torch.empty(4, 3)}
        >>> def load(tensors):
        ...     for name, tensor in tensors:
        ...         weights["qk"].chunk(2)[name == "k"].copy_(tensor[2:])
        >>> model = pydist.ModelSpec.from_shapes({"q": (4, 3), "k": (4, 3)})
        >>> layout = pydist.trace_layout(weights, load, model=model)
        >>> [(piece.tensor, piece.start, piece.offset) for piece in layout.pieces(0)]
        [('q', (2, 0), 0), ('k', (2, 0), 6)]
    """
    with collective(group, "trace_layout") as channel:
        with channel.all_or_raise() as ballot:
            if not isinstance(model, ModelSpec):
                raise PydistError(
                    f"model must be a ModelSpec, as from read_model, not {model!r:.60}"
                )
            skipped = list(filter(SkipPatterns(skip).matches, catalog_of(model).ids))
            kept = model_without(model, skipped)
            ballot.vote("the model and skip", sha256(repr(kept.shapes).encode()).hexdigest()[:16])
            own_shard = _trace_and_vote(ballot, weights, load, model, kept)
        ballot.require_same("the model and skip")
        shards = ballot.values("holding", ShardMetadata)
        _require_any_written(shards)

        # Weights in block FP8 have scales, which the loader fills only from a quantised model.
        quantized = with_codes(kept, shards, None)
        if quantized is not kept:
            with channel.all_or_raise() as ballot:
                whole_model = quantized_like(model, quantized)
                own_shard = _trace_and_vote(ballot, weights, load, whole_model, quantized)
            kept = quantized
            shards = ballot.values("holding", ShardMetadata)

        layout = layout_of_shards(channel, kept, shards, own_shard)
    _remember_own_rank(layout, channel.rank)
    return layout


def _trace_and_vote(
    ballot: Ballot, weights: Weights | None, load: Loader | None, model: ModelSpec, kept: ModelSpec
) -> ShardMetadata | None:
    """Trace this rank's loader and vote what it holds, unless the rank has no weights."""
    if weights is None:
        return None
    if not callable(load):
        raise PydistError(f"load must be a function, such as load_weights, not {load!r:.60}")
    shard = trace(weights, load, model, kept)
    ballot.vote("holding", shard)
    return shard


def _require_any_written(shards: Iterable[ShardMetadata]) -> None:
    """Refuse a trace in which no rank's loader wrote more than zeros."""
    # The first column of a piece is the number of its logical tensor.
    if not any((shard.pieces.rows[:, :1] != PADDING).any() for shard in shards):
        raise PydistError(
            "the loader wrote none of the model's tensors into the weights; it must copy them "
            "in place, in this thread, and know the model's names"
        )


def _remember_own_rank(layout: Layout, rank: int) -> None:
    """Note this process's rank for `own_rank`, for as long as this very layout object lives."""
    _own_ranks[id(layout)] = rank
    weakref.finalize(layout, _own_ranks.pop, id(layout), None)


def own_rank(layout: Layout) -> int:
    """Which of a layout's ranks this process is, for a call that is not given a group.

    It refuses to guess where the layout's ranks may be those of another group than the job's.
    """
    if len(layout.ranks) == 1:
        return layout.ranks[0]
    if id(layout) in _own_ranks:
        return _own_ranks[id(layout)]

    rank = get_global_rank()
    world_size = get_world_size()
    holds = index_of(layout).holds
    other_ranks = [other for other in ranks_in_connections() if other != rank and holds(other)]
    if other_ranks or max(layout.ranks) >= world_size or not holds(rank):
        also = f", and rank {other_ranks[0]} of a connection" if other_ranks else ""
        raise PydistError(
            f"the layout is on ranks {abbreviate(layout.ranks)}, and this process is rank {rank} "
            f"of {world_size} in its job{also}; say which shard it holds with rank="
        )
    return rank
