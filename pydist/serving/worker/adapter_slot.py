"""One named adapter in one worker: where its values are, whatever the engine does with its slots.

The engine loads an evicted adapter again from a host copy of its own, which a write into the slot
would leave stale. To pin the slot is no cure: the engine would still admit as many other adapters
as it has slots, and then fail. So the engine gets an empty *stub* for the adapter, and pydist keeps
the host copy, of this worker's shard only.

The copy is made late. An update writes into the slot, and the slot is *saved* only when the engine
is about to load another adapter, or to sleep. Whenever the engine has loaded the stub, the copy is
*installed* over it. An adapter that has no slot at the time is written into its host copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pydist.copy.memory import CPU
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.adapter import AdaptedWeight
from pydist.core.models.spec import ModelSpec


class Slot(ABC):
    """The memory of one adapter. An engine's subclass fills in the abstract methods.

    An update calls `targets`, `begin` and `finish`. The subclass sees to it that `save` and
    `install` are called as the engine loads adapters.

    Args:
        buffers: All the engine's buffers for LoRA, by any names that the workers share.
    """

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        self._buffers = buffers
        self._holding: ShardMetadata | None = None
        """Where the last write has put the factors."""
        self._host: dict[str, Tensor] = {}
        """A copy of the slot of each buffer that has factors. It is allocated when it is needed."""
        self._unsaved: int | None = None
        """The slot whose values are newer than the host copy, if there is one."""
        self._views: dict[int, dict[str, Tensor]] = {}
        """What `_views_of` has made, by the slot's index."""

        # These three describe the connection, whose first write may be yet to come.
        self._next_holding: ShardMetadata | None = None
        self._next_host: dict[str, Tensor] = {}
        self._is_written_on_host = False

        self._target: int | None = None
        """The slot that the update writes, or None for the host copy."""

    # What each engine implements

    @abstractmethod
    def require_room(self, weights: Sequence[AdaptedWeight]) -> None:
        """Refuse an adapter that the engine's settings leave no room for."""

    @abstractmethod
    def load(
        self,
        weights: Sequence[AdaptedWeight],
        tensors: Mapping[str, Tensor],
        base: ModelSpec | None,
    ) -> None:
        """Have the engine's own code put an adapter into slot 0. It is only ever traced.

        `base` has the tensors of the engine's checkpoint, if they are known.
        """

    @abstractmethod
    def _index(self) -> int | None:
        """The slot that the engine has given the adapter, if it has one now."""

    @abstractmethod
    def _register(self) -> None:
        """Give the engine the stub, and have it loaded if that evicts no other adapter."""

    def _take_form(self) -> None:  # noqa: B027
        """The adapter that was last traced is the one that is served from now on."""

    @abstractmethod
    def _activate(self, index: int) -> None:
        """Do what the engine's loader does after it has copied the factors into a slot."""

    @property
    def _changes_values(self) -> bool:
        """Whether `_activate` computes with the factors, so that the slot has other values."""
        return False

    # Connecting

    def traced_views(self) -> dict[str, Tensor]:
        """The memory that `load` writes."""
        return {name: buffer[0] for name, buffer in self._buffers.items()}

    def expect(self, holding: ShardMetadata, *, is_patched: bool) -> None:
        """Prepare for a new connection's writes. What is served stays as it is."""
        self._next_holding = holding
        self._next_host = self._host if holding == self._holding else {}
        self._views = {}
        # Patches are checked while the engine serves, and so while it may give the slot away.
        self._is_written_on_host = is_patched or self._changes_values
        if self._is_written_on_host:
            self.save()
            self._allocate(self._next_host, holding)

    def _allocate(self, host: dict[str, Tensor], holding: ShardMetadata) -> None:
        if host:
            return
        with torch.inference_mode(False):
            for held in holding.tensors:
                dtype = self._buffers[held.name].dtype
                host[held.name] = torch.zeros(held.shape, dtype=dtype, device=CPU)

    def _views_of(self, index: int, holding: ShardMetadata) -> dict[str, Tensor]:
        return {held.name: self._buffers[held.name][index] for held in holding.tensors}

    # Updating

    def targets(self) -> Mapping[str, Tensor]:
        """The memory that has the adapter now, and that an update is to write."""
        holding = self._next_holding
        assert holding is not None
        if self._is_written_on_host:
            self._target = None
            return self._next_host

        if self._index() is None:
            self._register()
        index = self._target = self._index()
        if index is None:
            self.save()
            self._allocate(self._next_host, holding)
            return self._next_host
        if index not in self._views:
            self._views[index] = self._views_of(index, holding)
        return self._views[index]

    def begin(self) -> None:
        """Call this just before the first write into `targets`."""
        if self._holding is not self._next_holding:
            if self._holding != self._next_holding:
                self._clear()
            self._holding = self._next_holding
            self._host = self._next_host
            self._take_form()
        self._unsaved = self._target

    def _clear(self) -> None:
        """Zero what an earlier trainer's adapter has left, which may have had other targets."""
        index = self._index()
        if index is None or self._holding is None:
            return
        with torch.inference_mode():
            for view in self._views_of(index, self._holding).values():
                view.zero_()

    def finish(self) -> None:
        """Make the slot ready to serve what was written."""
        index = self._index()
        if index is None:
            self._register()
        elif self._target is None:
            self.install(index)
        else:
            with torch.inference_mode():
                self._activate(index)

    # As the engine loads adapters

    def save(self) -> None:
        """Bring the host copy up to date. Call this before any slot is overwritten or lost."""
        if self._unsaved is None or self._holding is None:
            return
        self._allocate(self._host, self._holding)
        with torch.inference_mode():
            for name, host in self._host.items():
                host.copy_(self._buffers[name][self._unsaved])
        self._unsaved = None

    def install(self, index: int) -> None:
        """Copy the adapter into a slot, whose other buffers the engine has zeroed."""
        with torch.inference_mode():
            for name, host in self._host.items():
                self._buffers[name][index].copy_(host)
            self._activate(index)
