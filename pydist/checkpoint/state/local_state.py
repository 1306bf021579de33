"""Saves and restores an optimizer whose state is *local*: it means something only where it is.

Adafactor's factors, an 8-bit optimizer's blocks and a momentum that one replica owns are such.
Each rank stores what its own `state_dict` gives, and a load hands that to `load_state_dict`, as
with `torch.save`. Any other layout is refused, with the reason that the save found.

The tensors are stored as flat *blocks* in one folder, and so are written, checked and read in
pieces like any weight. A block that several ranks have alike is stored once.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydist.checkpoint.state.entries import optimizers, wrappers
from pydist.checkpoint.state.entries.local_values import KnownTypes, LocalDecoder, LocalEncoder
from pydist.checkpoint.state.entries.optimizers import OptimizerReading
from pydist.checkpoint.state.moments import OptimizerEntry, layout_of_wholes
from pydist.checkpoint.state.restoring import LoadPlan
from pydist.copy.checksums import checksums
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Views
from pydist.core.layouts.layout import Layout
from pydist.shell.collective import Collective

LOCAL = "local"
"""The key, in an optimizer's details, of its local state."""


class _BlockFacts(NamedTuple):
    """What tells a block from another rank's."""

    numel: int
    dtype: str
    checksum: int


class CollectedLocalState(NamedTuple):
    """This rank's part of a local state, ready to be written."""

    details: dict[str, Any]
    layout: Layout | None
    """That of all ranks' blocks. None if there are none."""
    blocks: dict[str, Tensor]


def _known_types(entry: OptimizerEntry) -> KnownTypes:
    owners = [param.owner for param in entry.params]
    holders = [*entry.unwrapped.wrappers, *entry.unwrapped.parts, *owners]
    return KnownTypes(holders, entry.params)


def _placement_digest(entry: OptimizerEntry) -> str:
    """A digest that is equal if a rank steps the same parts of the same tensors, in one order."""
    names = {id(located.param): (located.module.name, located.name) for located in entry.located}
    group_numbers: dict[int, int] = {}
    rows = []
    for param in entry.params:
        group_number = group_numbers.setdefault(id(param.group), len(group_numbers))
        offsets = param.flat_offset, param.pool and param.pool.offset
        shapes = list(param.stepped.shape), list(param.key.shape)
        facts = param.algorithm, param.is_stepped_here, param.has_master
        rows.append((names.get(id(param)), group_number, offsets, shapes, facts))
    counts = len(entry.unwrapped.parts), len(entry.unwrapped.wrappers)
    return hashlib.sha256(repr((rows, counts)).encode()).hexdigest()[:16]


def _facts_of(blocks: Sequence[Tensor]) -> list[_BlockFacts]:
    if not blocks:
        return []
    dtypes = [dtype_name(block.dtype) for block in blocks]
    codes = np.array([CODES[dtype] for dtype in dtypes])
    shapes = np.array([[len(block)] for block in blocks])
    views = Views.packed(np.arange(len(blocks)), codes, 0, shapes)
    sums = checksums(views, Memory(blocks), codes, codes, Scratch())
    return list(map(_BlockFacts, shapes[:, 0].tolist(), dtypes, sums.tolist()))


def collect_local_state(
    channel: Collective, entry: OptimizerEntry, reading: OptimizerReading, reason: str
) -> CollectedLocalState:
    """Collective. Take an optimizer's state as each rank has it. `reason` says why it is local."""
    with channel.all_or_raise():
        encoder = LocalEncoder(_known_types(entry))
        states = optimizers.local_states(entry.unwrapped, entry.params, reading)
        masters = [param.key for param in entry.masters]
        value = encoder.encode([states, masters, reading.wrapper_states])
        blocks = encoder.blocks()
        own_facts = _facts_of(blocks)

    # A block is named after the first rank that has it.
    known_names: dict[tuple[int, _BlockFacts], str] = {}
    headers_by_rank = {}
    for rank, all_facts in enumerate(channel.gather(own_facts, list[_BlockFacts])):
        headers = {}
        for number, facts in enumerate(all_facts):
            name = known_names.setdefault((number, facts), f"block-{number}-of-rank-{rank}")
            headers[name] = (facts.numel,), facts.dtype
        if headers:
            headers_by_rank[rank] = headers

    names = list(headers_by_rank.get(channel.rank, ()))
    local = {
        "reason": reason,
        "placement": _placement_digest(entry),
        "blocks": list(zip(names, encoder.are_on_host(blocks), strict=True)),
        "value": value,
    }
    layout = layout_of_wholes(headers_by_rank) if headers_by_rank else None
    return CollectedLocalState({LOCAL: local}, layout, dict(zip(names, blocks, strict=True)))


def add_local_state(
    plan: LoadPlan, entry: OptimizerEntry, local: Mapping[str, Any], *, is_same_layout: bool
) -> None:
    """Check an optimizer against this rank's saved local state, and add the writes."""
    name = entry.name
    if not is_same_layout or local["placement"] != _placement_digest(entry):
        what = "with the same groups and kind of optimizer" if is_same_layout else "in that layout"
        raise PydistError(
            f"{name} fits only the layout of the {plan.saved.size} rank(s) that saved it "
            f'({local["reason"]}); resume it {what}, or pass skip="{name}" to start it afresh'
        )

    known = _known_types(entry)
    reader = plan.saved.value(name, "optimizer", None, {}).tensors
    saved_headers = (reader.headers if reader else None) or {}
    blocks = {}
    for block_name, is_on_host in local["blocks"]:
        if block_name not in saved_headers:
            raise PydistError(f"the saved {name} lacks its tensor {block_name}")
        shape, dtype = saved_headers[block_name]
        device = "cpu" if is_on_host else known.device
        blocks[block_name] = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
    if reader is not None and blocks:
        layout = layout_of_wholes({plan.rank: {key: saved_headers[key] for key in blocks}})
        plan.add_tensors(reader, layout, blocks, list(blocks))

    # This trial, on blocks that are not yet filled, refuses a class that the process lacks.
    decoder = LocalDecoder(known, list(blocks.values()))
    decoder.decode(local["value"])
    plan.writes.append(partial(_write, plan, entry, decoder, local["value"]))


def _write(plan: LoadPlan, entry: OptimizerEntry, decoder: LocalDecoder, value: Any) -> None:
    def is_kept(setting: str) -> bool:
        return plan.skip.matches(f"{entry.name}.{setting}")

    states, masters, wrapper_states = decoder.decode(value)
    for param, saved in zip(entry.masters, masters, strict=True):
        param.key.copy_(saved)
    optimizers.load_local_states(entry.unwrapped, entry.params, states, is_kept)
    for wrapper, state in zip(entry.unwrapped.wrappers, wrapper_states, strict=True):
        if state is not None:
            wrappers.load_own_state(wrapper, state)
