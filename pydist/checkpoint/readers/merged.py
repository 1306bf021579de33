"""Reads a trainer's checkpoint of a peft model as the plain model, with its LoRA merged in.

An adapted weight is in no file, so it is computed into memory of the reader's own. Only the rows
that the caller has announced are computed, and only they take room.
"""

import math
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG
from pydist.checkpoint.readers.archives import ArchivedTensor, parsing
from pydist.checkpoint.readers.base import RowRanges
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.chunks import ChunkedTensor
from pydist.checkpoint.readers.lora import (
    VERL_SETTINGS,
    LowRankChange,
    lora_settings,
    split_lora,
)
from pydist.checkpoint.readers.reshaping import located_once, sliced
from pydist.checkpoint.readers.trees import ChunkedTensors
from pydist.core.dtypes import itemsize
from pydist.core.errors import PydistError
from pydist.core.geometry.windows import Window, whole_window

if TYPE_CHECKING:
    from torch import Tensor

_BATCH_NUMEL = 4 << 20


@dataclass(frozen=True, eq=False)
class MergedReader(ChunkedReader):
    """Its `tensors` are the base's weights, and it adds their `changes` as they are read."""

    changes: Mapping[str, LowRankChange] = field(kw_only=True, repr=False)
    _memory: dict[str, mmap.mmap] = field(default_factory=dict, init=False, repr=False)
    """By name, the addresses of a merged weight. They take room only once they are written."""

    def _merged_view(self, name: str) -> "Tensor":
        import torch

        shape, dtype, _ = self.tensors[name]
        if name not in self._memory:
            nbytes = math.prod(shape) * itemsize(dtype)
            self._memory[name] = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(self._memory[name], dtype=getattr(torch, dtype)).view(shape)

    def _merge(self, name: str, rows: range | None) -> None:
        """Compute some rows of a weight in float32 or wider, and round them once."""
        import torch

        change = self.changes[name]
        merged = self._merged_view(name)
        dtype = torch.promote_types(merged.dtype, torch.float32)
        right, left = (self.maps.whole(factor, name).to(dtype) for factor in (change.a, change.b))
        if change.is_transposed:
            left, right = right.T, left.T

        base = located_once(self.tensors[name])
        rows = range(len(merged)) if rows is None else rows
        batch_rows = max(_BATCH_NUMEL // merged.shape[1], 1)
        for begin in range(rows.start, rows.stop, batch_rows):
            end = min(begin + batch_rows, rows.stop)
            weight = self.maps.whole(sliced(base, 0, range(begin, end)), name).to(dtype)
            merged[begin:end] = weight.addmm_(left[begin:end], right, alpha=change.scale)

    def hold(self, wanted: RowRanges) -> None:
        for name in wanted.keys() & self.changes.keys():
            self._merge(name, wanted[name])

    def renamed(self, tensors: ChunkedTensors) -> Self:
        new_names = {id(tensor): name for name, tensor in tensors.items()}
        changes = {}
        for name, change in self.changes.items():
            if id(self.tensors[name]) not in new_names:
                raise PydistError(f"pydist cannot both translate {name} and merge a LoRA into it")
            changes[new_names[id(self.tensors[name])]] = change
        return replace(self.having(tensors), changes=changes)

    @cached_property
    def _changed_names(self) -> dict[int, str]:
        """The names of the weights that change, by the ids of their stored tensors."""
        return {id(self.tensors[name]): name for name in self.changes}

    def chunks_of(
        self, stored: ChunkedTensor, views: Mapping[Window, ArchivedTensor]
    ) -> "Iterator[tuple[Window, Tensor]]":
        name = self._changed_names.get(id(stored))
        if name is None:
            yield from super().chunks_of(stored, views)
        else:
            yield whole_window(stored.shape), self._merged_view(name)

    def require_equal(self, tensors: ChunkedTensors, name: str, alias: str) -> None:
        if not self._changed_names.keys().isdisjoint(map(id, (tensors[name], tensors[alias]))):
            raise PydistError(
                f"the LoRA changes {name} and {alias} apart, and the model's config ties them; "
                "give a config with tie_word_embeddings=false, and allow that difference"
            )
        super().require_equal(tensors, name, alias)

    def whole(self) -> "Mapping[str, Tensor]":
        self.hold(dict.fromkeys(self.changes))
        return {
            name: self._merged_view(name) if name in self.changes else self.maps.whole(tensor, name)
            for name, tensor in self.tensors.items()
        }

    def done_with(self, tensors: "Mapping[str, Tensor]") -> None:
        super().done_with(tensors)
        for memory in self._memory.values():
            memory.madvise(mmap.MADV_DONTNEED)


def merged(reader: ChunkedReader) -> MergedReader:
    """The reader of the plain model, given one whose tensors are a peft model's."""
    settings = lora_settings(reader.path)
    if settings is None:
        raise PydistError(
            f"{reader.path} has a LoRA, and nothing there gives its scale; put the run's "
            f'{ADAPTER_CONFIG} in the folder, or a {VERL_SETTINGS} such as {{"r": 8, '
            '"lora_alpha": 16}'
        )
    # verl's settings do not say so, but peft adapts GPT-2's layers as (in, out) in any case.
    is_gpt2 = (reader.config or {}).get("model_type") == "gpt2"
    is_transposed = bool(settings.get("fan_in_fan_out")) or is_gpt2
    with parsing(reader.path):
        weights, changes = split_lora(reader.tensors, settings, has_transposed_layers=is_transposed)
    values = {item.name: getattr(reader, item.name) for item in fields(ChunkedReader)}
    return MergedReader(**values, changes=changes).having(weights).with_config(reader.config)
