"""The groups of ranks that hold flat shards of a model's live tensors, as under ZeRO-3 or FSDP1.

`fusion` gives the pieces of each whole live tensor, however that is made of logical ones. A rank's
pieces are what is left of those in its range of the tensor.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from pydist.core.geometry.flat_cuts import FlatCut, pieces_in_ranges, range_in_shard
from pydist.core.geometry.pieces import Pieces
from pydist.core.geometry.windows import whole_window
from pydist.core.layouts.groups import LocalTensor, RankGroup
from pydist.core.layouts.naming import tensors_named
from pydist.core.models.spec import ModelSpec


def flat_groups(
    model: ModelSpec,
    entries: Iterable[tuple[str, FlatCut]],
    members_at: Mapping[tuple[int, ...], Sequence[int]],
) -> Iterator[RankGroup]:
    """The groups of a mesh. `members_at` has the members at each of the mesh's coordinates."""
    tensors = tensors_named(model, entries)
    whole = tensors.group((), lambda _, shape: whole_window(shape))
    whole_pieces = cache(whole.pieces)
    whole_locals = cache(whole.locals)
    axes, _, shard_numels, starts = np.array(tensors.rules, np.int64).T
    numels = cache(lambda: np.array([np.prod(local.shape) for local in whole_locals()], np.int64))

    def pieces_at(coordinates: tuple[int, ...]) -> Pieces:
        begins = np.array(coordinates, np.int64)[axes] * shard_numels - starts
        ends = begins + shard_numels
        return pieces_in_ranges(whole_pieces(), begins.clip(0, numels()), ends.clip(0, numels()))

    def locals_at(coordinates: tuple[int, ...]) -> list[LocalTensor]:
        local_tensors = []
        for local, cut in zip(whole_locals(), tensors.rules, strict=True):
            position = coordinates[cut.axis]
            begin, end = range_in_shard(local.shape, cut.start, cut.shard_numel, position)
            flat = local._replace(shape=(end - begin,), window=None, flat_range=(begin, end))
            local_tensors.append(flat)
        return local_tensors

    for coordinates, members in members_at.items():
        yield RankGroup(members, partial(pieces_at, coordinates), partial(locals_at, coordinates))
