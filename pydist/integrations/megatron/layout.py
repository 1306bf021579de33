"""The layout of a live Megatron model: by its family's table, or else by Megatron-Bridge."""

from torch import nn

from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import Pieces
from pydist.core.layouts.engines.megatron_live import (
    Place,
    Stage,
    layout_of_stages,
    require_same_function,
)
from pydist.core.layouts.kinds.traced import Holding, traced_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.decoder import Decoder
from pydist.core.models.skipping import Skip, is_prediction_layer
from pydist.core.models.spec import ModelSpec, catalog_of, model_without, stored_form
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.bridge import BridgeMappings, bridge_knows
from pydist.shell.channel import Collective


def _by_table(
    channel: Collective, weights: nn.Module | None, model: ModelSpec, skip: Skip
) -> Layout:
    with channel.all_or_raise() as ballot:
        if part := weights and megatron.part_of(weights):
            require_same_function(megatron.settings_of(megatron.chunks_of(weights)[0]), model)
            ballot.vote("stage", part[1])
    stages = ballot.values("stage", Stage)
    own = [(part[0], stages.index(part[1]))] if part else []
    everyone = channel.gather(own, list[tuple[Place, int]])
    parts = {rank: (its[0][0], stages[its[0][1]]) for rank, its in enumerate(everyone) if its}
    with channel.all_or_raise():
        layout = layout_of_stages(model, parts)
        if weights:
            megatron.require_all_placed(weights, layout, channel.rank, skip)
    return layout


def _by_bridge(channel: Collective, weights: nn.Module | None, model: ModelSpec) -> Layout:
    """Layers for multi-token prediction that the Megatron model lacks are left out."""
    kept = model = stored_form(model)
    with channel.all_or_raise():
        mappings = BridgeMappings(weights, model) if weights else None
    with channel.all_or_raise():
        if mappings:
            mappings.list_tasks()
    while True:
        with channel.all_or_raise() as ballot:
            if holding := mappings and mappings.trace(kept):
                ballot.vote("holding", holding)
        holdings, catalog = ballot.values("holding", Holding), catalog_of(kept)
        tables = (Pieces(each.pieces.of_width(3 + 3 * catalog.ndim)) for each in holdings)
        held = {tensor for table in tables for tensor in table.tensor.tolist()}
        if not (absent := [name for at, name in enumerate(catalog.names) if at not in held]):
            break
        if lacking := [name for name in absent if not is_prediction_layer(name)]:
            raise PydistError(f"the Megatron model lacks {some(lacking)}, which its config has")
        kept = model_without(model, absent).model_copy(update={"config_json": model.config_json})
    seats = channel.gather([holdings.index(holding)] if holding else [], list[int])
    return traced_layout(kept, holdings, {rank: seat[0] for rank, seat in enumerate(seats) if seat})


def can_describe(model: ModelSpec) -> bool:
    return isinstance(model.structure, Decoder) or bridge_knows(model)


def megatron_layout(
    channel: Collective, weights: nn.Module | None, model: ModelSpec, skip: Skip
) -> Layout:
    """Collective. `weights` is None on a rank that holds none."""
    if isinstance(model.structure, Decoder):
        return _by_table(channel, weights, model, skip)
    return _by_bridge(channel, weights, model)
