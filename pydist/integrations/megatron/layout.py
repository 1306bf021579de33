"""The layout of a live Megatron model: by its family's table, or else by Megatron-Bridge."""

from collections.abc import Iterable

from torch import nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import Pieces
from pydist.core.layouts.engines.megatron_live import (
    MegatronCoordinates,
    MegatronStage,
    layout_of_stages,
)
from pydist.core.layouts.engines.megatron_settings import require_same_function
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.layouts.layout import Layout
from pydist.core.models.decoder import Decoder
from pydist.core.models.names import SkipPatterns, is_prediction_layer
from pydist.core.models.spec import ModelSpec, catalog_of, model_without, stored_form
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.bridge import BridgeMappings, bridge_knows
from pydist.shell.collective import Collective
from pydist.weights.tracing.shards import layout_of_shards


def can_describe(model: ModelSpec) -> bool:
    """Whether `megatron_layout` has a way for this model."""
    return isinstance(model.structure, Decoder) or bridge_knows(model)


def megatron_layout(
    channel: Collective, weights: nn.Module | None, model: ModelSpec, skip: SkipPatterns
) -> Layout:
    """The layout of a Megatron model. Collective. `weights` is None on a rank that holds none."""
    if isinstance(model.structure, Decoder):
        return _by_table(channel, weights, model, skip)
    return _by_bridge(channel, weights, model)


def _by_table(
    channel: Collective, weights: nn.Module | None, model: ModelSpec, skip: SkipPatterns
) -> Layout:
    """A `MegatronLayout`, from each rank's coordinates and the description of its stage."""
    with channel.all_or_raise() as ballot:
        if weights:
            coordinates, stage = megatron.part_of(weights)
            first_chunk = megatron.chunks_of(weights)[0]
            require_same_function(megatron.settings_of(first_chunk), model)
            ballot.vote("stage", stage)

    # Equal votes travel once, so a rank names its stage by its index among the distinct ones.
    stages = ballot.values("stage", MegatronStage)
    own_part = [(coordinates, stages.index(stage))] if weights else []
    parts = {}
    for rank, rank_parts in enumerate(
        channel.gather(own_part, list[tuple[MegatronCoordinates, int]])
    ):
        if rank_parts:
            rank_coordinates, stage_index = rank_parts[0]
            parts[rank] = (rank_coordinates, stages[stage_index])

    with channel.all_or_raise():
        layout = layout_of_stages(model, parts)
        if weights:
            megatron.require_all_placed(weights, layout, channel.rank, skip)
    return layout


def _by_bridge(channel: Collective, weights: nn.Module | None, model: ModelSpec) -> Layout:
    """A traced layout. Layers for multi-token prediction that no rank has are left out of it."""
    model = stored_form(model)
    with channel.all_or_raise():
        mappings = BridgeMappings(weights, model) if weights else None
    with channel.all_or_raise():
        if mappings:
            mappings.list_tasks()

    kept = model
    while True:
        with channel.all_or_raise() as ballot:
            own_shard = mappings.trace(kept) if mappings else None
            if own_shard:
                ballot.vote("holding", own_shard)
        shards = ballot.values("holding", ShardMetadata)
        absent = _held_by_none(kept, shards)
        if not absent:
            break
        if lacking := [name for name in absent if not is_prediction_layer(name)]:
            raise PydistError(
                f"the Megatron model lacks {abbreviate(lacking)}, which its config has"
            )
        # Pieces refer to tensors by number, so a smaller model needs another trace.
        kept = model_without(model, absent).model_copy(update={"config_json": model.config_json})

    return layout_of_shards(channel, kept, shards, own_shard)


def _held_by_none(model: ModelSpec, shards: Iterable[ShardMetadata]) -> list[str]:
    """The logical tensors of which no rank has a piece."""
    catalog = catalog_of(model)
    # A piece's row has three numbers, and then a start, a size and a stride for each dim.
    row_width = 3 + 3 * catalog.ndim
    held: set[int] = set()
    for shard in shards:
        held.update(Pieces(shard.pieces.of_width(row_width)).tensor.tolist())
    return [name for number, name in enumerate(catalog.names) if number not in held]
