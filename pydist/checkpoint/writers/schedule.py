"""Brings a layout's weights to the ranks that write their files, a load for each at a time."""

from collections.abc import Mapping
from datetime import timedelta

from torch import Tensor

from pydist.checkpoint.formats.checkpoint import data_bytes, divide_into_files
from pydist.checkpoint.formats.files_layout import files_layout, partly_held
from pydist.checkpoint.formats.loads import BLOCK_BYTES, Load, loads_of
from pydist.copy.memory import DTYPES
from pydist.core import dtypes
from pydist.core.geometry.partition import ceil_div, round_up
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import ReshardPlan
from pydist.reshard.runner import Runner
from pydist.shell.groups import Group

_LEAST_LOAD_BYTES = 2 << 20


def writers_of(layout: Layout, most: int) -> tuple[int, ...]:
    return layout.ranks[:: ceil_div(len(layout.ranks), most)]


def slices_in(buffer: Tensor, load: Load) -> dict[str, Tensor]:
    return {
        name: buffer[at : at + (end - begin) * dtypes.itemsize(dtype)].view(
            DTYPES[dtypes.CODES[dtype]]
        )
        for name, (begin, end, dtype, at) in load.slices.items()
    }


class Waves:
    """The same on every rank."""

    def __init__(
        self, layout: Layout, model: ModelSpec, most_writers: int, file_bytes: int, load_bytes: int
    ) -> None:
        """`model` is what the files hold. The sizes are the most that are wanted."""
        self._layout, self._model, self._parts = layout, model, partly_held(layout.model)
        writers = writers_of(layout, most_writers)
        self.files = divide_into_files(model, len(writers), file_bytes)
        self.total_bytes = sum(map(data_bytes, self.files))
        load_bytes = min(max(map(data_bytes, self.files)) // 2, load_bytes)
        self.load_bytes = round_up(max(load_bytes, _LEAST_LOAD_BYTES), BLOCK_BYTES)
        numbered = list(enumerate(self.files))
        self.shares = {x: dict(numbered[first :: len(writers)]) for first, x in enumerate(writers)}
        """Each writer's files, by number."""
        self.loads = {x: list(loads_of(its, self.load_bytes)) for x, its in self.shares.items()}

    def __len__(self) -> int:
        return max(map(len, self.loads.values()))

    def __getitem__(self, number: int) -> Mapping[int, Load]:
        """By writer."""
        return {writer: its[number] for writer, its in self.loads.items() if number < len(its)}

    def names(self, number: int) -> list[str]:
        return list(dict.fromkeys(name for load in self[number].values() for name in load.slices))

    def runner(
        self, number: int, group: Group | None, staging_bytes: int, timeout: timedelta
    ) -> Runner | None:
        """Into the slices of that wave's loads, if they have any."""
        if not (slices := {x: load.slices for x, load in self[number].items() if load.slices}):
            return None
        loads = files_layout(self._model, slices, self._parts)
        plan = ReshardPlan(self._layout, [loads], None, self.names(number))
        return Runner(plan, group=group, staging_bytes=staging_bytes, timeout=timeout)
