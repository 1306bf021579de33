"""Reads a layout off a live model: from its tensors' placements, or from what its loader does."""

import weakref
from collections.abc import Iterable, Sequence
from hashlib import sha256

from torch import nn

from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.kinds.live import Entry, agreed, live_layout
from pydist.core.layouts.kinds.live_model import stored_model_of, with_live_form
from pydist.core.layouts.kinds.traced import Holding, traced_layout, with_codes
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.quantized import quantized_like
from pydist.core.models.skipping import Skip
from pydist.core.models.spec import ModelSpec, catalog_of, model_without
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.layout import megatron_layout
from pydist.shell.channel import Collective, collective
from pydist.shell.connection import ranks_in_connections
from pydist.shell.groups import Group
from pydist.shell.identity import get_global_rank, get_world_size
from pydist.weights.binding.binding import Weights
from pydist.weights.describing import Description, describe
from pydist.weights.tracing.loaders import Loader, trace


def layout_of(
    weights: Weights | Sequence[nn.Module] | None,
    *,
    model: ModelSpec | None = None,
    group: Group | None = None,
) -> Layout:
    """The layout of live weights, read off their DTensor placements. Collective.

    The logical tensors of a transformers model are those that `save_pretrained` would write. A
    Megatron model, or a list of its chunks, needs `model`. It gives a `MegatronLayout` if that has
    a family, and otherwise what a trace of Megatron-Bridge's mappings shows.

    Args:
        weights: A module or a mapping of tensors, or None on a rank that holds nothing.
            Plain tensors count as replicated.
        model: Gives the tensors its logical names, as the engine layouts need.
        group: By default the default process group.

    Raises:
        PydistError: A placement cannot be expressed, or the tensors do not fit `model`. Or a
            Megatron model has a setting that contradicts `model`'s config.
        RankError: Another rank failed.

    Example:
        >>> pydist.layout_of(torch.nn.Linear(3, 2)).shapes(0)
        {'weight': (2, 3), 'bias': (2,)}
    """
    with collective(group, "layout_of") as channel:
        return discover_layout(channel, weights, model, Skip())


def discover_layout(
    channel: Collective,
    weights: Weights | Sequence[nn.Module] | None,
    model: ModelSpec | None,
    skip: Skip,
) -> Layout:
    """`layout_of`, within another call. `model` may lack the parameters that `skip` matches."""
    with channel.all_or_raise() as ballot:
        weights, own = megatron.as_one_module(weights), Description()
        if module := megatron.to_be_read(weights, model):
            ballot.vote("megatron", True)
        elif weights is not None:
            own = describe(weights, model)
        if own.entries:
            ballot.vote("entries", own.entries)
            ballot.vote("unsure", own.unsure)
        if own.config_json:
            ballot.vote("config", own.config_json)
    if ballot.values("megatron", bool):
        with channel.all_or_raise():
            if model is None:
                raise PydistError(megatron.NEEDS_MODEL)
        return remember_own_rank(megatron_layout(channel, module, model, skip), channel.rank)

    # Ranks of one pipeline stage have the same table of entries, and differ in their coordinates.
    tables = ballot.values("entries", tuple[Entry, ...])
    if not tables:
        raise PydistError("no rank has any tensor")
    seat = [(tables.index(own.entries), own.coordinates)] if own.entries else []
    everyone = channel.gather(seat, list[tuple[int, tuple[int, ...]]])
    seats = {rank: its[0] for rank, its in enumerate(everyone) if its}

    entries = agreed(tables)
    if model is None:
        config = next(iter(ballot.values("config", str)), None)
        model = stored_model_of(entries).model_copy(update={"config_json": config})
    model = with_live_form(model, entries, set().union(*ballot.values("unsure", set[str])))
    if skip.patterns:
        tables = [_optional(table, skip) for table in tables]
    return remember_own_rank(live_layout(seats, tables, model), channel.rank)


def _optional(table: Sequence[Entry], skip: Skip) -> tuple[Entry, ...]:
    """A skipped parameter is treated as a buffer is: it is dropped if the model lacks it."""
    return tuple(
        entry._replace(is_parameter=False) if skip.matches(entry.name) else entry for entry in table
    )


def trace_layout(
    weights: Weights | None,
    load: Loader | None,
    *,
    model: ModelSpec,
    group: Group | None = None,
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
    holding = None
    with collective(group, "trace_layout") as channel:
        with channel.all_or_raise() as ballot:
            if not isinstance(model, ModelSpec):
                raise PydistError(
                    f"model must be a ModelSpec, as from read_model, not {model!r:.60}"
                )
            skipped = list(filter(Skip(skip).matches, catalog_of(model).ids))
            kept = model_without(model, skipped)
            ballot.vote("the model and skip", sha256(repr(kept.shapes).encode()).hexdigest()[:16])
            if weights is not None:
                if not callable(load):
                    raise PydistError(
                        f"load must be a function, such as load_weights, not {load!r:.60}"
                    )
                ballot.vote("holding", holding := trace(weights, load, model, kept))
        ballot.require_same("the model and skip")
        holdings = ballot.values("holding", Holding)
        if not any((each.pieces.rows[:, :1] != PADDING).any() for each in holdings):
            raise PydistError(
                "the loader wrote none of the model's tensors into the weights; it must copy them "
                "in place, in this thread, and know the model's names"
            )
        if (coded := with_codes(kept, holdings, None)) is not kept:
            with channel.all_or_raise() as ballot:
                whole = quantized_like(model, coded)
                if weights is not None and load is not None:
                    ballot.vote("holding", holding := trace(weights, load, whole, coded))
            kept, holdings = coded, ballot.values("holding", Holding)
        seats = channel.gather([holdings.index(holding)] if holding else [], list[int])
    held = {rank: seat[0] for rank, seat in enumerate(seats) if seat}
    return remember_own_rank(traced_layout(kept, holdings, held), channel.rank)


_discovered: dict[int, int] = {}
"""By the identity of a layout that was read off this process's weights, its rank in that."""


def remember_own_rank(layout: Layout, rank: int) -> Layout:
    _discovered[id(layout)] = rank
    weakref.finalize(layout, _discovered.pop, id(layout), None)
    return layout


def own_rank(layout: Layout) -> int:
    """Refuses to guess where the layout's ranks may be those of another group than the job's."""
    if len(layout.ranks) == 1:
        return layout.ranks[0]
    if id(layout) in _discovered:
        return _discovered[id(layout)]
    rank, size, holds = get_global_rank(), get_world_size(), index_of(layout).holds
    others = [other for other in ranks_in_connections() if other != rank and holds(other)]
    if others or max(layout.ranks) >= size or not holds(rank):
        also = f", and rank {others[0]} of a connection" if others else ""
        raise PydistError(
            f"the layout is on ranks {some(layout.ranks)}, and this process is rank {rank} of "
            f"{size} in its job{also}; say which shard it holds with rank="
        )
    return rank
