"""Decides which rank writes which bytes in each wave, and plans the reshard that brings them."""

from collections.abc import Mapping
from datetime import timedelta

from torch import Tensor

from pydist.checkpoint.formats.batches import (
    BLOCK_BYTES,
    WriteBatch,
    batches_of,
    layout_of_batches,
    partly_held,
)
from pydist.checkpoint.formats.checkpoint import data_bytes, divide_into_files
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.copy.memory import DTYPES
from pydist.core import dtypes
from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan, planner_of
from pydist.reshard.runner import Runner
from pydist.shell.groups import GroupLike

_LEAST_BATCH_BYTES = 2 << 20
_KEPT_PLANS = 16
"""So many waves keep their plans. A save has more only if moving a wave takes far longer than
planning it."""


def writers_of(layout: Layout, most: int) -> tuple[int, ...]:
    """At most so many of a layout's ranks, spread evenly, so that they lie on many hosts."""
    stride = ceil_div(len(layout.ranks), most)
    return layout.ranks[::stride]


def tensor_in(buffer: Tensor, span: slice, dtype: str) -> Tensor:
    """A flat view of a span of a buffer of bytes."""
    return buffer[span].view(DTYPES[dtypes.CODES[dtype]])


def runs_in(buffer: Tensor, batch: WriteBatch) -> dict[str, Tensor]:
    """The local tensors that a wave's reshard fills, as views of the batch's buffer."""
    return {
        name: tensor_in(buffer, slice(run.at_bytes, run.end_bytes), run.dtype)
        for name, run in batch.runs.items()
    }


class WriteSchedule:
    """The shards of a save, their writers, and each writer's batches. All ranks make the same.

    It is a sequence of waves. Wave n is the nth batch of each writer that has so many.
    """

    files: list[dict[str, StoredTensor]]
    """The tensors in each shard."""
    shares: dict[int, dict[int, dict[str, StoredTensor]]]
    """Each writer's shards, by shard number."""
    batches: dict[int, list[WriteBatch]]
    """Each writer's batches, in order."""

    def __init__(
        self,
        layout: Layout,
        model: ModelSpec,
        most_writers: int,
        file_bytes: int | None,
        batch_bytes: int,
    ) -> None:
        """`model` is what the files hold. `file_bytes` and `batch_bytes` are upper limits."""
        self._layout = layout
        self._model = model
        self._held_parts = partly_held(layout.model)
        self._plans: dict[int, ReshardPlan] = {}

        writers = writers_of(layout, most_writers)
        self.files = divide_into_files(model, len(writers), file_bytes)
        file_sizes = [data_bytes(file) for file in self.files]
        self.total_bytes = sum(file_sizes)
        batch_bytes = min(max(file_sizes) // 2, batch_bytes)
        self.batch_bytes = round_up(max(batch_bytes, _LEAST_BATCH_BYTES), BLOCK_BYTES)

        numbered_files = list(enumerate(self.files))
        self.shares = {}
        self.batches = {}
        for position, writer in enumerate(writers):
            self.shares[writer] = dict(numbered_files[position :: len(writers)])
            self.batches[writer] = list(batches_of(self.shares[writer], self.batch_bytes))

    def __len__(self) -> int:
        """The number of waves."""
        return max(map(len, self.batches.values()))

    def __getitem__(self, number: int) -> Mapping[int, WriteBatch]:
        """The batches of one wave, by writer."""
        return {
            writer: batches[number]
            for writer, batches in self.batches.items()
            if number < len(batches)
        }

    def names(self, number: int) -> list[str]:
        """The tensors of which a wave has any part."""
        names: list[str] = []
        for batch in self[number].values():
            names += batch.slices
        return list(dict.fromkeys(names))

    def keeps_plan(self, number: int) -> bool:
        """Whether a wave's plan is kept. Those of a large model would take too much memory."""
        return number < _KEPT_PLANS

    def _plan(self, number: int) -> ReshardPlan | None:
        """The reshard that fills a wave's batches, or None if they hold nothing but headers."""
        batches = {writer: batch for writer, batch in self[number].items() if batch.slices}
        if not batches:
            return None
        plan = self._plans.get(number)
        if plan is None:
            destination = layout_of_batches(self._model, batches, self._held_parts)
            plan = ReshardPlan(self._layout, [destination], None, self.names(number))
            if self.keeps_plan(number):
                planner_of(plan).keeps_work = True
                self._plans[number] = plan
        return plan

    def runner(
        self, number: int, group: GroupLike | None, staging_bytes: int, timeout: timedelta
    ) -> Runner | None:
        """What runs a wave's reshard, if it has one."""
        plan = self._plan(number)
        if plan is None:
            return None
        return Runner(plan, group=group, staging_bytes=staging_bytes, timeout=timeout)

    @remembered
    def unread_tensors(self, rank: int) -> frozenset[str]:
        """A rank's local tensors that no wave reads, as other replicas supply their values."""
        index = index_of(self._layout)
        if not index.holds(rank) or len(index.groups) == len(self._layout.ranks):
            return frozenset()
        read: set[str] = set()
        for plan in filter(None, map(self._plan, range(len(self)))):
            read |= planner_of(plan).work(rank).local_tensors_read()
        unread = (local for local in index.shard(rank).locals if local.name not in read)
        return frozenset(name for local in unread for name in (local.name, *local.aliases))
