"""Compares the parts of a tensor that a layout says several ranks hold alike.

Each rank votes a checksum for every box that it shares with another rank. Once the ballot has
closed, all ranks see all the checksums, and so find the same differences.
"""

import numpy as np

from pydist.copy.checksums import checksums
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.job.messages import Ballot
from pydist.core.layouts.index import LayoutIndex
from pydist.core.planning.replicas import Replicas


def vote_on_replicas(
    ballot: Ballot,
    replicas: Replicas,
    memory: Memory,
    scratch: Scratch,
    most_numel: int | None = None,
) -> None:
    """Vote the checksum of each replicated box, or of `most_numel` of its elements if given."""
    views = replicas.views
    sums = checksums(views, memory, views.dtype, views.dtype, scratch, most_numel)
    # A row is the logical tensor's number, the box's start and shape, and the checksum.
    ballot.vote("replicas", np.column_stack([replicas.boxes, sums]).tolist())


def unequal_replicas(ballot: Ballot, src: LayoutIndex) -> dict[str, tuple[int, int]]:
    """The tensors whose replicas differ, each with two ranks that show the difference."""
    first_votes: dict[tuple[int, ...], tuple[int, int]] = {}
    unequal: dict[str, tuple[int, int]] = {}
    for rank, rows in ballot.tally("replicas", list[list[int]]).items():
        for *box, checksum in rows:
            first_checksum, first_rank = first_votes.setdefault(tuple(box), (checksum, rank))
            if checksum != first_checksum:
                tensor_number = box[0]
                unequal.setdefault(src.names[tensor_number], (first_rank, rank))
    return unequal
