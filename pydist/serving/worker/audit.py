"""`Engines.verify` on a connection: whether the workers hold the trainer's weights.

A weight that is written shard to shard is simply read, and its checksums are compared with the
trainer's. Two kinds cannot be: one that a kernel has *repacked* since, and one that the loader has
computed from whole tensors. For those an update leaves a *seal*: the checksums of what came in, and
a digest of each weight as the engine then held it. They hold the trainer's weights if the trainer's
checksums are still those, and their memory still has that digest.

A seal costs two reads of those weights while the engine is paused, which is less than repacking or
loading them does. A connection's first update reads all weights so, to find the repacked ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pydist.copy.checksums import checksums
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.dtypes import CODES
from pydist.core.geometry.views import Ints, Views
from pydist.reshard.comparison import Comparison
from pydist.reshard.runner import Runner
from pydist.serving.worker.receiver import Receiver
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors
from pydist.weights.tracing.ledger import key_of

_SCRATCH_BYTES = 32 << 20
_WORD_BYTES = 4
_UPDATE_FIRST = "no trainer with this layout has sealed it; update first"


@runtime_checkable
class ShowsWeights(Protocol):
    """A receiver that has more weights, or other ones, than `weight_views` shows."""

    def live_weights(self) -> Mapping[str, Tensor]:
        """All the weights, in the form in which the engine computes with them."""


class Finding(NamedTuple):
    """Why one worker cannot be said to hold the trainer's weights."""

    rank: int
    text: str
    is_certain: bool
    """Whether a tensor is known to differ. If not, `text` says why it cannot be compared."""


def _as_words(weight: Tensor) -> Tensor:
    """A weight's bits in the order of its memory, as a vector of integers."""
    in_memory_order = weight.data.permute(weight.dim_order())
    data = in_memory_order.reshape(-1).view(torch.uint8)
    is_aligned = len(data) % _WORD_BYTES == 0 and data.storage_offset() % _WORD_BYTES == 0
    return data.view(torch.int32) if is_aligned else data


def _digests_of(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """A checksum of each weight that has any values."""
    words = {
        name: _as_words(weight)
        for name, weight in weights.items()
        if weight.numel() and not weight.is_meta
    }
    if not words:
        return {}
    vectors = list(words.values())
    dtypes = np.array([CODES["int32" if x.dtype == torch.int32 else "uint8"] for x in vectors])
    shapes = np.array([[1, len(vector)] for vector in vectors])
    views = Views.packed(np.arange(len(vectors)), dtypes, 0, shapes)
    sums = checksums(views, Memory(vectors), dtypes, dtypes, Scratch(_SCRATCH_BYTES))
    return dict(zip(words, sums.tolist(), strict=True))


@dataclass
class _Seal:
    """What the last update has left with one worker's model."""

    repacked: set[str] | None = None
    """The weights that the engine repacks. It is None until an update has shown them."""
    sums: dict[bytes, Ints] = field(default_factory=dict)
    """The checksums of what came in, by the signature of each route's comparison."""
    digests: dict[str, int] = field(default_factory=dict)
    obstacle: str = _UPDATE_FIRST
    """Why a route has no `sums`, if it has none."""


_seals: WeakKeyDictionary[Receiver, _Seal] = WeakKeyDictionary()
"""A seal outlives its connection, and serves the next trainer that has the same layout."""


class Audit:
    """One rank's part in `Engines.verify`. The trainer's ranks give no `receiver`.

    On a worker, an update calls `note_views`, `begin`, `note_batch` for each batch, and `finish`.
    """

    def __init__(
        self,
        receiver: Receiver | None,
        direct: Runner | None,
        batches: Sequence[Runner],
        direct_names: Sequence[str],
    ) -> None:
        self._receiver = receiver
        self._direct = direct
        self._batches = batches
        self._direct_names = direct_names
        self._seal = _seals.setdefault(receiver, _Seal()) if receiver else _Seal()
        self._views: Mapping[str, Tensor] = {}
        """The memory that the direct route is writing."""
        self._repacked_transfers: Ints | None = None
        """The direct route's transfers into repacked weights, once an update has shown them."""

    @property
    def has_repacked(self) -> bool:
        """Whether an update has shown weights that the engine repacks."""
        return bool(self._seal.repacked)

    def _live_weights(self, views: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._receiver.live_weights() if isinstance(self._receiver, ShowsWeights) else views

    # Sealing

    def plan_ahead(self) -> None:
        """List now the transfers that a worker's first seal goes over."""
        if self._receiver and self._direct:
            _ = self._direct.comparison.signature

    def note_views(self, views: Mapping[str, Tensor]) -> None:
        self._views = views

    def begin(self) -> None:
        """Break the seal, since the weights are about to change."""
        self._seal.sums = {}
        self._seal.digests = {}
        self._seal.obstacle = _UPDATE_FIRST

    def note_batch(self, runner: Runner, batch: Mapping[str, Tensor]) -> None:
        """Take the checksums of a batch, before the loader gets it."""
        self._seal.sums[runner.comparison.signature] = runner.comparison.held(batch)

    def finish(self, finish: Callable[[], None]) -> None:
        """Run the engine's `finish`, and seal."""
        seal = self._seal
        views = self._views
        self._views = {}
        if self._direct and views:
            self._finish_direct(self._direct.comparison, views, finish)
        else:
            finish()
        if not seal.sums:
            return

        live = self._live_weights(views)
        unreadable = {name: live[name] for name in live if not self._is_read(name, live[name])}
        try:
            seal.digests = _digests_of(unreadable)
        except (RuntimeError, TypeError, NotImplementedError) as error:
            # An engine may keep a weight in a class of its own, and its update must not fail of it.
            self.begin()
            seal.obstacle = f"its memory cannot be read ({error})"

    def _finish_direct(
        self, comparison: Comparison, views: Mapping[str, Tensor], finish: Callable[[], None]
    ) -> None:
        """Run `finish`, and keep the checksums that it is about to change."""
        transfers = self._repacked_transfers
        if transfers is not None and not len(transfers):
            finish()
            return
        sums = comparison.held(views, transfers)
        finish()
        if transfers is None:
            changed = np.flatnonzero(comparison.held(views) != sums)
            transfers = self._note_repacked(comparison, views, changed)
            sums = sums[transfers]
        if len(transfers):
            sealed = np.zeros(len(comparison.local_names), np.int64)
            sealed[transfers] = sums
            self._seal.sums[comparison.signature] = sealed

    def _note_repacked(
        self, comparison: Comparison, views: Mapping[str, Tensor], changed: Ints
    ) -> Ints:
        """Note the weights that `finish` has changed, or that the engine holds in other memory.

        Returns the transfers into them.
        """
        storages = {key_of(weight) for weight in self._live_weights(views).values()}
        repacked = self._seal.repacked or set()
        repacked.update(comparison.local_names[transfer] for transfer in changed.tolist())
        repacked.update(name for name, view in views.items() if key_of(view) not in storages)
        self._seal.repacked = repacked
        is_repacked = [name in repacked for name in comparison.local_names]
        self._repacked_transfers = np.flatnonzero(is_repacked)
        return self._repacked_transfers

    def _is_read(self, name: str, weight: Tensor) -> bool:
        """Whether the direct route's checksums cover all that an update writes of a weight."""
        if not self._direct or name in (self._seal.repacked or ()):
            return False
        filled_numel = self._direct.comparison.filled_numel.get(name)
        return filled_numel == weight.numel() if self._batches else filled_numel is not None

    # Comparing

    def compare(self, channel: Collective, tensors: BoundTensors | None) -> list[Finding]:
        """Collective. The findings of all workers, at most one of each. Nothing is written."""
        runners = [self._direct, *self._batches] if self._direct else list(self._batches)
        expected = [runner.comparison.expected(channel, tensors) for runner in runners]
        with channel.all_or_raise() as ballot:
            if self._receiver:
                findings = self._judge(self._receiver, channel.rank, expected)
                if findings:
                    ballot.vote("finding", max(findings, key=lambda finding: finding.is_certain))
        return ballot.values("finding", Finding)

    def _judge(self, receiver: Receiver, rank: int, expected: list[Ints]) -> list[Finding]:
        """Compare this worker's weights with the trainer's checksums, route by route."""
        seal = self._seal
        findings = []
        views: Mapping[str, Tensor] = {}
        if self._direct:
            direct_expected, *expected = expected
            views = receiver.weight_views(self._direct_names)
            findings = self._judge_direct(rank, self._direct.comparison, views, direct_expected)

        for runner, batch_expected in zip(self._batches, expected, strict=True):
            comparison = runner.comparison
            sealed = seal.sums.get(comparison.signature)
            if sealed is None:
                text = f"{comparison.source_name(0)} goes through its loader, and {seal.obstacle}"
                findings.append(Finding(rank, text, is_certain=False))
            elif wrong := np.flatnonzero(sealed != batch_expected).tolist():
                text = f"it has not been given the trainer's {comparison.source_name(wrong[0])}"
                findings.append(Finding(rank, text, is_certain=True))

        live = self._live_weights(views)
        digests = _digests_of({name: live[name] for name in seal.digests if name in live})
        changed = [name for name in seal.digests if digests.get(name) != seal.digests[name]]
        if changed:
            text = f"its {changed[0]} has changed since the last update wrote it"
            findings.append(Finding(rank, text, is_certain=True))
        return findings

    def _judge_direct(
        self, rank: int, comparison: Comparison, views: Mapping[str, Tensor], expected: Ints
    ) -> list[Finding]:
        """Compare the weights that are written shard to shard: by their seal if repacked."""
        seal = self._seal
        sealed = seal.sums.get(comparison.signature)
        repacked = seal.repacked or set()
        is_repacked = np.array([name in repacked for name in comparison.local_names], bool)
        found = comparison.held(views)
        findings = []
        if sealed is not None:
            found = np.where(is_repacked, sealed, found)
        elif is_repacked.any():
            found = np.where(is_repacked, expected, found)
            name = comparison.local_names[is_repacked.argmax()]
            text = f"its kernels have repacked {name}, and {seal.obstacle}"
            findings.append(Finding(rank, text, is_certain=False))

        if wrong := np.flatnonzero(found != expected).tolist():
            name = comparison.local_names[wrong[0]]
            text = f"its {name} differs from the trainer's {comparison.source_name(wrong[0])}"
            if seal.repacked is None:
                text += ", unless its kernels have repacked it, which a first update would show"
            findings.append(Finding(rank, text, is_certain=True))
        return findings
