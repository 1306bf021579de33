"""Copies a state's tensors to the host, so that training can go on while they are written."""

from collections.abc import Sequence
from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pydist.checkpoint.state.collecting import CollectedState, TensorFolder
from pydist.checkpoint.writers.shards import WriteJob, unread_tensors
from pydist.copy import storage
from pydist.copy.copier import Copier
from pydist.copy.memory import Memory, identity
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES, dtype_name
from pydist.core.geometry.partition import round_up
from pydist.core.geometry.views import Views

_BUFFER_BYTES = 1 << 30
"""torch rounds pinned memory up to a power of two, so one buffer for all could waste half."""
_ALIGNMENT_BYTES = 64

_form_of = attrgetter("shape", "dtype")


def _copy_on_host(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each source to its destination, all in one call that writes past the CPU's cache."""
    sources, destinations = zip(*pairs, strict=True)
    source_memory = Memory(sources)
    destination_memory = Memory(destinations)
    dtype_codes = np.array([CODES[dtype_name(source.dtype)] for source in sources])
    flat_shapes = np.array([[source.numel()] for source in sources])
    views = Views.packed(np.arange(len(sources)), dtype_codes, 0, flat_shapes)
    copier = Copier((views, views), (source_memory, destination_memory), Scratch())
    copier.run(source_memory, destination_memory)


def _copy_to_host(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each source to its destination. The GPUs copy while the host does its own part."""
    host_pairs = []
    devices = set()
    for source, destination in pairs:
        if source.is_cpu:
            host_pairs.append((source, destination))
        else:
            destination.copy_(source, non_blocking=True)
            devices.add(source.device)
    if host_pairs:
        _copy_on_host(host_pairs)
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


class Stager:
    """The host memory of a background save.

    It is kept for the next one, since fresh memory costs more than the copy into it.
    """

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []
        """The views of the buffers that the last save had. The next one most likely fits them."""

    @torch.no_grad()
    def stage(self, collected: CollectedState, rank: int) -> CollectedState:
        """The same state, with copies in this memory in the place of its live tensors.

        Replicas share the writing. A tensor that the others supply is not copied, and zeros that
        take no memory stand in for it.
        """
        read: list[Tensor] = []
        for folder in collected.folders.values():
            unread = unread_tensors(folder.layout, WriteJob(folder.model), rank)
            read += [tensor for name, tensor in folder.tensors.items() if name not in unread]
        if collected.adapter is not None:
            read += collected.adapter.tensors.values()

        # A tensor that has several names is copied once.
        identities = {id(tensor): identity(tensor) for tensor in read}
        live = {identities[id(tensor)]: tensor for tensor in read}
        copies = dict(zip(live, self._copies_for(list(live.values())), strict=True))
        _copy_to_host([(tensor, copies[key]) for key, tensor in live.items() if tensor.numel()])

        def copy_of(tensor: Tensor) -> Tensor:
            key = identities.get(id(tensor)) or identity(tensor)
            if key not in copies:
                copies[key] = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            return copies[key]

        def staged(folder: TensorFolder) -> TensorFolder:
            tensors = {name: copy_of(tensor) for name, tensor in folder.tensors.items()}
            return folder._replace(tensors=tensors, weights=None)

        folders = {name: staged(folder) for name, folder in collected.folders.items()}
        adapter = None if collected.adapter is None else staged(collected.adapter)
        return collected._replace(folders=folders, adapter=adapter)

    def _copies_for(self, live: Sequence[Tensor]) -> list[Tensor]:
        """A host tensor for each live one."""
        if list(map(_form_of, live)) != list(map(_form_of, self._copies)):
            self._copies = []  # They would keep buffers alive that are about to be replaced.
            self._copies = self._allocate_like(live)
        return self._copies

    def _allocate_like(self, live: Sequence[Tensor]) -> list[Tensor]:
        """New views of the buffers, laid end to end."""
        gpu = next((tensor.device for tensor in live if tensor.is_cuda), None)
        remaining_bytes = sum(round_up(tensor.nbytes, _ALIGNMENT_BYTES) for tensor in live)
        free = torch.empty(0, dtype=torch.uint8, device="cpu")  # The rest of the current buffer.
        buffers_used = 0
        copies = []
        for tensor in live:
            nbytes = round_up(tensor.nbytes, _ALIGNMENT_BYTES)
            if len(free) < nbytes:
                buffer_bytes = max(min(remaining_bytes, _BUFFER_BYTES), nbytes)
                free = self._buffer(buffers_used, buffer_bytes, gpu)
                buffers_used += 1
            copies.append(free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
            free = free[nbytes:]
            remaining_bytes -= nbytes
        return copies

    def _buffer(self, index: int, nbytes: int, gpu: torch.device | None) -> Tensor:
        """The kept buffer at `index` if it is large enough, or else a new one, pinned for `gpu`."""
        if index < len(self._buffers) and len(self._buffers[index]) >= nbytes:
            return self._buffers[index]

        del self._buffers[index:]
        if gpu is None:
            buffer = storage.empty(nbytes, torch.uint8, "cpu")
        else:
            with torch.cuda.device(gpu):  # Pinning makes a context on the current device.
                buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._buffers.append(buffer)
        return buffer


_idle_stagers: WeakKeyDictionary[torch.nn.Module, list[Stager]] = WeakKeyDictionary()


def idle_stagers(owner: torch.nn.Module | None) -> list[Stager]:
    """A module's stagers that no save is using. They live as long as the module.

    A save takes its stager out of this list, and only its thread puts it back, once it has ended.
    So no copy can land in memory that is still being written to disk.
    """
    if owner is None:
        return []
    return _idle_stagers.setdefault(owner, [])
