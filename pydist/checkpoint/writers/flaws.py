"""Keeps a NaN or an infinity from replacing good values, and a cast from making an infinity.

A writer scans each batch while the disk takes it, in the background for a background save. Only if
it finds something is anything else read: the source, to tell an overflow from a mask, and the old
files, since a tensor that was already as bad loses nothing.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum

import torch
from torch import Tensor

from pydist import _native
from pydist.checkpoint.formats.batches import WriteBatch
from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.readers.huggingface import read_folder
from pydist.checkpoint.readers.mapping import MappedFiles
from pydist.checkpoint.storage.base import ignoring_damage
from pydist.checkpoint.storage.paths import StoredPath
from pydist.checkpoint.writers.schedule import runs_in, tensor_in
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import as_array, identity
from pydist.copy.paging import Pager
from pydist.core import dtypes
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING
from pydist.core.job.messages import Ballot
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.memo import remembered
from pydist.core.models.spec import ModelSpec
from pydist.integrations.torch.dtensor import local_tensor
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors
from pydist.weights.binding.finite import looks_like_a_mask
from pydist.weights.binding.modules import buffer_names

_CHUNK_NUMEL = 1 << 20
_READ_NUMEL = 32 << 20
_MASKS_INFINITY = 1e8
"""Masks often write -1e9, or their dtype's least value, for infinity. Such a value may overflow."""


class Flaw(IntEnum):
    """The worst kind of value that a tensor holds. A worse one compares as greater."""

    NONE = 0
    INFINITY = 1
    NAN = 2

    @property
    def words(self) -> str:
        """The flaw as a message names it."""
        return ("only finite values", "an infinity", "a NaN")[self]


def _largest_magnitudes(tensor: Tensor) -> Iterator[float]:
    """The largest magnitude in each part of a floating tensor, or a NaN for a part that has one."""
    dtype = dtypes.dtype_name(tensor.dtype)
    is_packed = tensor.is_cpu and tensor.is_contiguous()
    if is_packed and dtype in FORMATS:
        yield _native.largest(as_array(tensor), dtype, torch.get_num_threads())
    elif is_packed and tensor.dtype == torch.float8_e4m3fn:
        # It has no infinity, and its NaNs are the highest signed byte and the highest unsigned.
        codes = as_array(tensor)
        has_nan = codes.max() == 0xFF or codes.view("i1").max() == 0x7F
        yield math.nan if has_nan else 0.0
    else:
        for chunk in tensor.detach().reshape(-1).split(_CHUNK_NUMEL):
            wide = chunk.float() if chunk.itemsize == 1 else chunk
            yield wide.abs().amax().item()


def flaw_in(tensor: Tensor, infinity: float = math.inf) -> Flaw:
    """A tensor's worst value. A magnitude of `infinity` or more counts as infinite."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return Flaw.NONE
    magnitudes = list(_largest_magnitudes(tensor))
    if any(map(math.isnan, magnitudes)):
        return Flaw.NAN
    return Flaw.INFINITY if max(magnitudes) >= infinity else Flaw.NONE


def flaws_in_batch(batch: WriteBatch, buffer: Tensor) -> dict[str, Flaw]:
    """The tensors of a batch that have any flaw. Only a run that has one is scanned by slice."""
    flaws = {}
    for run_name, values in runs_in(buffer, batch).items():
        if flaw_in(values) is Flaw.NONE:
            continue
        for name in batch.runs[run_name].names:
            part = batch.slices[name]
            if flaw := flaw_in(tensor_in(buffer, part.in_batch, part.dtype)):
                flaws[name] = flaw
    return flaws


@remembered
def narrowed_tensors(layout: Layout, model: ModelSpec) -> set[str]:
    """The tensors that are saved in a dtype which cannot hold all that their source can."""
    index = index_of(layout)
    largest = {name: torch.finfo(getattr(torch, name)).max for name in dtypes.CASTABLE}
    narrowed = set()
    for name, code in zip(index.names, index.dtypes.tolist(), strict=False):
        if name not in model.shapes or model.dtype_of(name) not in largest:
            continue
        # The only other sources that are cast are quantised, and their scales are float32.
        source_largest = largest.get(dtypes.NAMES[code], largest["float32"])
        if largest[model.dtype_of(name)] < source_largest:
            narrowed.add(name)
    return narrowed


def masks_in(source: BoundTensors) -> frozenset[str]:
    """The local tensors that may be infinite whatever they hold: buffers and single numbers."""
    masks = buffer_names(source.weights, source.found)
    # A DTensor counts the elements of the whole, and so tells a number from a shard of one element.
    numbers = [local_tensor(tensor) for tensor in source.given if tensor.numel() == 1]
    if numbers:
        identities = set(map(identity, numbers))
        for name, tensor in source.found.items():
            if identity(tensor) in identities:
                masks.add(name)
    return frozenset(masks)


def _holders_of(layout: Layout, rank: int, names: Collection[str]) -> dict[str, list[str]]:
    """For each name of a rank's local tensors, the logical `names` that it has a part of."""
    index = index_of(layout)
    if not index.holds(rank):
        return {}
    shard = index.shard(rank)
    logical_numbers = shard.pieces.tensor.tolist()
    local_numbers = shard.pieces.local.tolist()
    holders: dict[str, list[str]] = {}
    for logical_number, local_number in zip(logical_numbers, local_numbers, strict=True):
        if logical_number == PADDING or index.names[logical_number] not in names:
            continue
        local = shard.locals[local_number]
        for local_name in (local.name, *local.aliases):
            holders.setdefault(local_name, []).append(index.names[logical_number])
    return holders


def vote_on_flaws(ballot: Ballot, flaws: Mapping[str, Flaw], topic: str = "flaws") -> None:
    """Tell the other ranks what this writer has found, for `flaws_in_weights`."""
    ballot.vote(topic, {name: int(flaw) for name, flaw in flaws.items()})


def flaws_in_weights(
    channel: Collective,
    ballot: Ballot,
    layout: Layout,
    model: ModelSpec,
    source: BoundTensors,
    masks: Collection[str] | None = None,
    reading: Callable[[list[str]], AbstractContextManager[object]] = nullcontext,
    pager: Pager | None = None,
    topic: str = "flaws",
) -> dict[str, Flaw]:
    """All writers' flaws but the infinities of masks. An overflow is refused. Collective.

    Args:
        channel: The call that writes.
        ballot: Has every rank's `vote_on_flaws`.
        layout: The layout of `source`.
        model: What the files hold.
        source: The tensors as they were before any cast.
        masks: The local tensors that may be infinite. By default `source` tells which.
        reading: Gives a context that is entered while the logical tensors it is given are read.
        pager: Fetches `source`, if that has no contents until it is fetched.
        topic: That of the votes.
    """
    flaws = {}
    # A tensor has one writer, so no two votes name the same one.
    for vote in ballot.values(topic, dict[str, int]):
        for name, flaw in vote.items():
            flaws[name] = Flaw(flaw)
    infinite = {name for name, flaw in flaws.items() if flaw is Flaw.INFINITY}
    if not infinite:
        return flaws

    with channel.all_or_raise() as causes:
        own_masks, own_infinite = _trace_infinities(
            infinite, layout, channel.rank, source, masks, reading, pager
        )
        causes.vote("masks", sorted(own_masks))
        causes.vote("infinite at the source", sorted(own_infinite))

    cast_to_infinity = infinite & narrowed_tensors(layout, model)
    overflowed = cast_to_infinity.difference(*causes.values("infinite at the source", list[str]))
    if overflowed:
        raise PydistError(
            f"{abbreviate(sorted(overflowed))} has a value too large for "
            f"{model.dtype_of(min(overflowed))}, in which it would be infinite, so nothing was "
            "written; choose a wider dtype"
        )
    all_masks = set[str]().union(*causes.values("masks", list[str]))
    infinite_masks = infinite & all_masks
    return {name: flaw for name, flaw in flaws.items() if name not in infinite_masks}


def _trace_infinities(
    infinite: Collection[str],
    layout: Layout,
    rank: int,
    source: BoundTensors,
    masks: Collection[str] | None,
    reading: Callable[[list[str]], AbstractContextManager[object]],
    pager: Pager | None,
) -> tuple[set[str], set[str]]:
    """Look at this rank's parts of the logical tensors that were written with an infinity.

    Returns those that are masks, and those that were already infinite before any cast.
    """
    local_masks = masks_in(source) if masks is None else masks
    # A mapping of tensors does not say which are buffers, so their names and values must tell.
    may_guess = masks is None and isinstance(source.weights, Mapping)
    found_masks: set[str] = set()
    already_infinite: set[str] = set()
    for local_name, names in _holders_of(layout, rank, infinite).items():
        tensor = source.found.get(local_name)
        if tensor is None:
            continue
        with reading(names), pager.holding([tensor]) if pager else nullcontext():
            is_mask = local_name in local_masks
            if may_guess and not is_mask:
                is_mask = looks_like_a_mask(local_name, tensor)
            flaw = flaw_in(tensor, _MASKS_INFINITY if is_mask else math.inf)
        if is_mask:
            found_masks.update(names)
        if flaw is not Flaw.NONE:
            already_infinite.update(names)
    return found_masks, already_infinite


def _old_tensors(folder: StoredPath | None) -> Mapping[str, StoredTensor]:
    """The tensors in a folder. There are none if it cannot be read."""
    if folder is not None:
        with ignoring_damage():
            _, stored = read_folder(folder)
            return stored or {}
    return {}


def _stored_flaw(maps: MappedFiles, stored: StoredTensor) -> Flaw:
    """The worst value of a tensor in a file, which is read a part at a time."""
    (tensor,) = maps.views({"": stored}).values()
    worst = Flaw.NONE
    for part in tensor.view(-1).split(_READ_NUMEL):
        with maps.holding([part]):
            worst = max(worst, flaw_in(part))
    return worst


def require_no_worse(
    flaws: Mapping[str, Flaw], old: StoredPath | None, role: str, folder: StoredPath
) -> None:
    """Refuse tensors that are worse than their namesakes in `old`, or that have none there.

    `role` says whose tensors they are, and `folder` is the one that is saved to.
    """
    old_tensors = _old_tensors(old) if flaws else {}
    maps = MappedFiles()
    for name, flaw in flaws.items():
        if name in old_tensors and _stored_flaw(maps, old_tensors[name]) >= flaw:
            continue
        raise PydistError(
            f"{name} has {flaw.words} in {role}, and finite values are never replaced by such; "
            f"{folder} is unchanged. To keep these values, save them to a new folder"
        )
