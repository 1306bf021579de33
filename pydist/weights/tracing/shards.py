"""Puts the shards that ranks have found, each for itself, together into one layout."""

from collections.abc import Sequence

from pydist.core.layouts.kinds.traced import ShardMetadata, traced_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.shell.collective import Collective


def layout_of_shards(
    channel: Collective,
    model: ModelSpec,
    shards: Sequence[ShardMetadata],
    own_shard: ShardMetadata | None,
) -> Layout:
    """Collective. The layout in which each rank has its `own_shard`, if it has one.

    `shards` are the distinct ones, from a ballot. Each rank only tells the others which is its own.
    """
    own_index = [shards.index(own_shard)] if own_shard else []
    indices = channel.gather(own_index, list[int])
    index_by_rank = {rank: index[0] for rank, index in enumerate(indices) if index}
    return traced_layout(model, shards, index_by_rank)
