"""The `Receiver` of a LoRA adapter that is sent by itself, and the proof that all of it is served.

Terms:

- An engine has *buffers* for LoRA, whose first dim counts its *slots*. An adapter is served from
  one slot. When there are more adapters than slots, the engine evicts one to load another.
- An adapter's *factors* are the two thin matrices of each weight that it changes, A and B. The
  trainer sends B times its scale, so the engine serves every adapter at scale 1.

The engine's own code for loading an adapter is traced, as the base model's loader is, and the
factors then go shard to shard into the slot.

Engines pass over much that they cannot serve, with at most a line in their log: a module that has
no buffer, an embedding, a vision tower. So every element of every factor must show in the trace of
some worker.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.kinds.traced import ShardMetadata, traced_layout
from pydist.core.layouts.layout import Layout
from pydist.core.models.adapter import AdaptedWeight, AdapterSpec
from pydist.core.models.names import is_prediction_layer
from pydist.core.models.spec import ModelSpec, catalog_of, model_with
from pydist.core.values import FrozenMatrix
from pydist.serving.protocol.commands import Invitation
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.worker.adapter_base import (
    BASE,
    BaseWatch,
    require_same_base,
)
from pydist.serving.worker.adapter_slot import Slot
from pydist.serving.worker.module import ModuleReceiver
from pydist.serving.worker.receiver import Receiver
from pydist.shell.collective import Collective
from pydist.weights.base_sums import WeightSums, sums_of_base
from pydist.weights.sharded_model import ShardedModel
from pydist.weights.tracing.loaders import trace

WAY_OUT = "or use lora='merge'"


class TrainerAdapter(NamedTuple):
    """What a trainer tells the workers of its adapter, beside the layout."""

    weights: tuple[AdaptedWeight, ...]
    """The adapted weights that engines are to serve."""
    base_config_json: str | None
    base_sums: list[WeightSums]

    @property
    def names(self) -> list[str]:
        """The names of the factors."""
        return [name for weight in self.weights for name in (weight.a, weight.b)]


def _served_weights(adapter: AdapterSpec, skipped: Collection[str]) -> tuple[AdaptedWeight, ...]:
    """The adapted weights that engines are to get. An adapter that none could serve is refused."""
    if adapter.beyond_lora:
        raise PydistError(
            f"an engine cannot serve this adapter, since {adapter.beyond_lora}; use lora='merge'"
        )
    # Prediction layers only propose tokens, so an engine generates the same without theirs.
    weights = tuple(
        weight
        for weight in adapter.weights
        if weight.a not in skipped
        and weight.b not in skipped
        and not is_prediction_layer(weight.weight)
    )
    if not weights:
        raise PydistError("the adapter has no weight left to send; narrow the patterns in skip=")
    return weights


def describe_adapter(
    channel: Collective, sharded: ShardedModel, allow_different: Collection[str]
) -> TrainerAdapter:
    """Collective, among the trainer's ranks. What the workers are to know of their adapter."""
    adapter = sharded.adapter
    if adapter is None:
        raise PydistError("lora='adapter' needs a model that has a LoRA, and no rank has one")
    weights = _served_weights(adapter, set(sharded.skipped))
    sums = [] if BASE in allow_different else sums_of_base(channel, sharded, weights)
    return TrainerAdapter(weights, adapter.base_config_json, sums)


class SlotReceiver:
    """The `Receiver` of one adapter in one worker. `Receiver` describes its methods.

    Args:
        slot: The adapter's memory.
        base: The receiver of the worker's base model, which is only asked and never written.
        module: That model.
        advice: Which of the engine's options give more modules a buffer.
    """

    checkpoint = None

    def __init__(self, slot: Slot, base: ModuleReceiver, module: nn.Module, advice: str) -> None:
        self.device = base.device
        self.doubt = base.doubt
        self.memory_option = base.memory_option
        self.advice = advice
        self._slot = slot
        self._base = base
        self._module = module
        self._weights: Sequence[AdaptedWeight] = ()
        self._is_patched = False
        self._watch: BaseWatch | None = None

    def expect(
        self, adapter: TrainerAdapter, allow_different: Sequence[str], *, is_patched: bool
    ) -> None:
        """Refuse an adapter that this engine cannot serve rightly. It is called before `trace`."""
        self._slot.require_room(adapter.weights)
        if config := adapter.base_config_json:
            self._base.require_same_function(config, [config], allow_different)
        self._watch = None
        if BASE not in allow_different:
            self._watch = BaseWatch(self._module)
            self._watch.require_present()
            require_same_base(self._base, self._module, adapter.base_sums)
        self._weights = adapter.weights
        self._is_patched = is_patched

    def inspect(
        self, model: ModelSpec, configs: Sequence[str] = (), allow_different: Sequence[str] = ()
    ) -> None:
        return None

    def scheme(self) -> None:
        return None

    def compressed(self, model: ModelSpec) -> None:
        return None

    def trace(self, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
        def load(tensors: Iterable[tuple[str, Tensor]]) -> None:
            self._slot.load(self._weights, dict(tensors), self._base.checkpoint)

        try:
            holding = trace(self._slot.traced_views(), load, model, kept)
        except PydistError as error:
            cause = error.__cause__.__cause__ if error.__cause__ else None
            reason = cause if isinstance(cause, PydistError) else error
            raise PydistError(f"it cannot load this adapter: {reason}; use lora='merge'") from error
        return _without_bare_buffers(holding, kept)

    def check(
        self,
        model: ModelSpec,
        holding: ShardMetadata,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        self._slot.expect(holding, is_patched=self._is_patched)

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        # The trainer then connects anew, and the two bases are compared again.
        if self._watch and self._watch.has_changed():
            raise PydistError("its base model has changed since the trainer connected")
        return self._slot.targets()

    def begin(self) -> None:
        self._slot.begin()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        raise NotImplementedError("no factor is sent whole")

    def finish(self, written: Sequence[str]) -> None:
        self._slot.finish()


def _pieces_of(matrix: FrozenMatrix, model: ModelSpec) -> Pieces:
    return Pieces(matrix.of_width(3 + 3 * catalog_of(model).ndim))


def _without_bare_buffers(holding: ShardMetadata, model: ModelSpec) -> ShardMetadata:
    """Leave out the buffers that the loader only zeroes, so that no update has to write them."""
    pieces = _pieces_of(holding.pieces, model)
    used = np.unique(pieces.local[pieces.tensor != PADDING])

    def of_used(matrix: FrozenMatrix) -> FrozenMatrix:
        table = _pieces_of(matrix, model)
        table = table[np.isin(table.local, used)]
        table.local[:] = np.searchsorted(used, table.local)
        return FrozenMatrix(table.rows)

    return ShardMetadata(
        tensors=tuple(holding.tensors[number] for number in used),
        pieces=of_used(holding.pieces),
        untouched=of_used(holding.untouched),
    )


def _is_covered(shape: tuple[int, ...], boxes: Ints) -> bool:
    """Whether boxes cover a matrix. Each row of `boxes` has a start and then a shape."""
    is_in_a_box = np.zeros(shape, bool)
    for row, column, height, width in boxes.tolist():
        is_in_a_box[row : row + height, column : column + width] = True
    return bool(is_in_a_box.all())


def _unplaced(model: ModelSpec, holdings: Sequence[ShardMetadata]) -> set[str]:
    """The factors of which some element is in no worker's slot."""
    catalog = catalog_of(model)
    pieces = Pieces.join([_pieces_of(holding.pieces, model).rows for holding in holdings], 2)
    pieces = pieces[pieces.tensor != PADDING]
    all_boxes = np.hstack([pieces.start, pieces.shape])

    unplaced = set(catalog.names)
    # Every layer and every expert is cut alike, so there are few distinct cases.
    verdicts: dict[tuple[object, ...], bool] = {}
    for tensor, rows in indices_by_key(pieces.tensor):
        name = catalog.names[tensor]
        boxes = all_boxes[rows]
        case = model.shapes[name], boxes.tobytes()
        if case not in verdicts:
            verdicts[case] = _is_covered(model.shapes[name], boxes)
        if verdicts[case]:
            unplaced.remove(name)
    return unplaced


def trace_slots(
    channel: Collective,
    receiver: Receiver | None,
    source: ModelSpec,
    adapter: TrainerAdapter,
    invitation: Invitation,
) -> Layout:
    """Collective. The layout of the workers' slots. `receiver` is None on the trainer's ranks."""
    model = model_with(source, adapter.names)
    with channel.all_or_refuse(UnfitError) as ballot:
        if receiver:
            assert isinstance(receiver, SlotReceiver)
            receiver.expect(adapter, invitation.allow_different, is_patched=invitation.delta)
            own = receiver.trace(model, model)
            ballot.vote("holding", own)
    holdings = ballot.values("holding", ShardMetadata)

    with channel.all_or_refuse(UnfitError) as ballot:
        if isinstance(receiver, SlotReceiver):
            unplaced = _unplaced(model, holdings)
            names = [weight.weight for weight in adapter.weights if {weight.a, weight.b} & unplaced]
            if names:
                raise PydistError(
                    f"it has no place for a LoRA on {abbreviate(names)}, and would generate "
                    f"without it; {receiver.advice}, {WAY_OUT}. If no engine is to get those "
                    "factors, name them in skip="
                )
            receiver.check(model, own, set(), is_whole=True, is_proven=True)
            ballot.vote("holder", (channel.rank, holdings.index(own)))
    return traced_layout(model, holdings, dict(ballot.values("holder", tuple[int, int])))
