"""The part of a draft's `Receiver` that is the same in every engine."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from pydist._warnings import warn
from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.prediction import prediction_tensors
from pydist.core.models.spec import ModelSpec, listed_model
from pydist.core.values import FrozenMatrix
from pydist.serving.protocol.unused import block_of
from pydist.serving.worker.coverage import (
    LoaderTrace,
    loaded_by,
    rejected_by,
    trace_with_skips,
    without,
)
from pydist.serving.worker.draft_sharing import LayerPlace, replaced, stand_in_for
from pydist.serving.worker.draft_sleeping import recover_from_sleep
from pydist.serving.worker.module import ModuleReceiver
from pydist.serving.worker.quantized.checkpoint import CALIBRATED

_NOTHING_HELD = ShardMetadata(tensors=(), pieces=FrozenMatrix([]))
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings?|embed|word_embeddings)\.weight$")


class DraftFacts(NamedTuple):
    """What an engine knows of one of its drafts."""

    path: str
    """Its checkpoint's folder, or its name on the hub."""
    is_in_targets_checkpoint: bool
    is_prediction: bool
    """Whether it is made of the target's prediction layers."""
    prediction_numbers: range
    """The numbers that those layers have, if the target's checkpoint numbers them."""
    has_dummy_weights: bool
    shared: Sequence[LayerPlace]
    """The layers that are the target's, or that the engine itself derives from the target's."""
    embedding_copy: LayerPlace | None = None
    """A layer that is to equal the target's embedding, which is on another pipeline stage."""


class DraftReceiver(ModuleReceiver):
    """A `Receiver` for a draft. A subclass also inherits from its engine's ordinary receiver.

    Connecting calls `offer`. If that takes any tensor, an `EngineSync` goes on as with any
    receiver. If not, each update calls `restore`. Either way, an update ends with `follow_target`.
    """

    def __init__(self, facts: DraftFacts, *arguments: Any) -> None:
        self.facts = facts
        self._is_lost = facts.has_dummy_weights
        """Whether the weights are neither a trainer's nor those of the draft's own checkpoint."""
        self._withheld: Set[str] = frozenset()
        """The trainer's tensors that the loader is not shown."""
        self._embedding: str | None = None
        """The trainer's tensor that fills `facts.embedding_copy`."""
        self._rest: dict[str, Tensor] = {}
        """The tensors of the draft's own checkpoint that the trainer lacks, in host memory."""
        self._stand_ins = {place: stand_in_for(place.layer) for place in facts.shared}
        with self._unshared():
            super().__init__(*arguments)

    @abstractmethod
    def _checkpoint_tensors(self) -> Iterable[tuple[str, Tensor]]:
        """Read the draft's own checkpoint, as its engine does at a start. It may raise anything."""

    def _learn_checkpoint(self, trace: LoaderTrace) -> None:
        """Prepare to load the whole of the draft's own checkpoint, of which this is the trace."""

    def follow_target(self) -> None:
        """Make again whatever the engine has copied from the target's weights."""

    # The layers that are shared

    def _unshared(self) -> AbstractContextManager[None]:
        """In this block, the draft has only its own layers."""
        return replaced(dict.fromkeys(self.facts.shared))

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        with self._unshared(), super()._as_loaded():  # type: ignore[safe-super]
            yield

    def _begin(self) -> None:
        with self._unshared():
            super()._begin()  # type: ignore[safe-super]

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._load_unshared(super()._load, tensors)  # type: ignore[safe-super]

    def _load_unshared(
        self,
        load: Callable[[Iterable[tuple[str, Tensor]]], None],
        tensors: Iterable[tuple[str, Tensor]],
    ) -> None:
        """Call a loader, with a stand-in for each layer that follows the target."""
        stand_ins: dict[LayerPlace, Any] = dict(self._stand_ins)
        copy_place = self.facts.embedding_copy
        if copy_place and self._embedding:
            # Loaders know this layer by various names, so it is filled without them.
            named = dict(tensors)
            if self._embedding in named:
                weight = copy_place.layer.weight
                weight.weight_loader(weight, named.pop(self._embedding))
            if not named:
                return
            tensors = named.items()
            stand_ins[copy_place] = stand_in_for(copy_place.layer)
        with replaced(stand_ins):
            load(tensors)

    # Connecting

    def offer(self, model: ModelSpec, *, is_apart: bool) -> set[str]:
        """The tensors that this worker's draft loads, of those that are meant for it.

        Args:
            model: The tensors that the trainer would send.
            is_apart: Whether they are a draft's own, and not those of the target.
        """
        self._embedding = None
        self._rest = {}
        offered = set(model.shapes) if is_apart else self._meant_for_draft(model)
        self.withhold(model.shapes.keys() - offered)
        if not offered:
            return set()
        model = without(model, self._withheld)
        self.inspect(model)
        if is_apart:
            model = without(model, rejected_by(self, model))
        return loaded_by(self, model)

    def _meant_for_draft(self, model: ModelSpec) -> set[str]:
        """The target's tensors that the draft's loader may be shown."""
        facts = self.facts
        predicting = prediction_tensors(model.shapes, facts.prediction_numbers)
        if facts.embedding_copy:
            layer = facts.embedding_copy.layer
            shape = (layer.org_vocab_size, layer.embedding_dim)
            embeddings = set(filter(_EMBEDDING.search, model.shapes)).difference(predicting)
            fitting = (name for name in embeddings if model.shapes[name] == shape)
            self._embedding = min(fitting, default=None)

        # A draft that has a checkpoint apart may use the target's names for other tensors.
        if facts.is_in_targets_checkpoint and (predicting or not facts.is_prediction):
            return set(model.shapes)
        meant = set(predicting) if facts.is_prediction else set()
        if self._embedding and (meant or self._own_checkpoint()):
            return meant | {self._embedding}
        self._embedding = None
        return meant

    def withhold(self, names: Set[str]) -> None:
        """From now on, the loader is not shown these tensors of the trainer's."""
        self._withheld = names

    def inspect(
        self, model: ModelSpec, configs: Sequence[str] = (), allow_different: Sequence[str] = ()
    ) -> str | None:
        # Engines rewrite a draft's config, and what a draft computes changes no output. So only
        # sizes are compared, and those of prediction layers have been, as the target's.
        if not self.facts.is_prediction:
            self._refuse_other_sizes(model.config_json, ["num_hidden_layers"])
        return self._inspect(model)

    @cached_property
    def checkpoint(self) -> ModelSpec | None:
        return None  # The config of a draft does not tell its tensors.

    def trace(self, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
        withheld = self._withheld & model.shapes.keys()
        if len(withheld) == len(model.shapes):
            return _NOTHING_HELD
        return super().trace(without(model, withheld), kept)

    def check(
        self,
        model: ModelSpec,
        holding: ShardMetadata,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        """Find what the trainer leaves unfilled in the draft's own checkpoint, or else refuse."""
        filled = {held.name for held in holding.tensors}
        self._untied = {alias: target for alias, target in model.tied.items() if alias in filled}

        required = set(self._required(is_proven=False))
        parameters = {
            name for name, weight in self._module.named_parameters() if weight.numel() > 1
        }
        unfilled = (required or parameters).intersection(holding.others)
        unfilled -= set(filter(CALIBRATED.search, unfilled))
        own = self._own_checkpoint() if unfilled else {}
        lacking = {name: tensor for name, tensor in own.items() if name not in model.shapes}
        if lacking:
            trace = self._trace_own(lacking)
            computed = lacking.keys() - trace.kept.shapes.keys()
            # These are loaded in every update, and the files may be replaced meanwhile.
            self._rest = {name: own[name].clone() for name in trace.sources(unfilled) | computed}
            unfilled -= trace.filled().keys()

        missing = sorted(unfilled & required)
        if is_whole and missing:
            raise PydistError(
                f"neither the trainer nor {self.facts.path} has anything that loads into "
                f"{abbreviate(missing)}"
            )

    # The draft's own checkpoint

    def _own_checkpoint(self) -> dict[str, Tensor]:
        """The tensors that the draft's files have for it. An engine may have been given none."""
        facts = self.facts
        has_others = facts.is_in_targets_checkpoint and facts.is_prediction
        tensors = {}
        try:
            for name, tensor in self._checkpoint_tensors():
                is_targets_layer = has_others and block_of(name)
                if not is_targets_layer or prediction_tensors([name], facts.prediction_numbers):
                    tensors[name] = tensor
        except (OSError, RuntimeError, ValueError):
            # Each engine and each kind of place has its own error for "no weights".
            return {}
        if has_others and not prediction_tensors(tensors, facts.prediction_numbers):
            return {}
        return tensors

    def _trace_own(self, tensors: Mapping[str, Tensor]) -> LoaderTrace:
        """Where the loader puts some tensors of the draft's own checkpoint."""
        headers = {
            name: (tuple(tensor.shape), dtype_name(tensor.dtype))
            for name, tensor in tensors.items()
        }
        withheld = self._withheld
        self._withheld = frozenset()
        try:
            return trace_with_skips(self, listed_model(headers), set())
        finally:
            self._withheld = withheld

    def _load_own(self, tensors: Mapping[str, Tensor]) -> None:
        """Load tensors of the draft's own checkpoint, which are quantised already if any are."""
        compression = self._compression
        self._compression = None
        try:
            self.load(tensors)
        finally:
            self._compression = compression

    # Updating

    def begin(self) -> None:
        recover_from_sleep(self._module)
        self._is_lost = True
        super().begin()
        if self._rest:
            self._load_own(self._rest)

    def finish(self, written: Sequence[str]) -> None:
        super().finish(written)
        self._is_lost = False

    def restore(self) -> None:
        """Load a draft that the trainer does not have from its own checkpoint, if it is lost."""
        self._is_lost |= recover_from_sleep(self._module)
        if not self._is_lost:
            return
        own = self._own_checkpoint()
        if not own:
            warn(
                f"its draft has no weights, since neither the trainer nor {self.facts.path} has "
                "them, so it generates more slowly than with no draft",
                RuntimeWarning,
            )
            self._is_lost = False
            return

        self._learn_checkpoint(self._trace_own(own))
        self._calibration = {
            name: own.pop(name).to(self.device, copy=True)
            for name in list(filter(CALIBRATED.search, own))
        }
        self.begin()
        self._load_own(own)
        self.finish([])


class AbsentDraft:
    """The `Receiver` of a worker that lacks a draft which others have, as on an earlier stage."""

    doubt: str | None = None
    checkpoint: ModelSpec | None = None

    def __init__(self, target: Any, scheme: BlockFp8 | None) -> None:
        self.device = target.device
        self.memory_option = target.memory_option
        self._scheme = scheme

    def scheme(self) -> BlockFp8 | None:
        return self._scheme

    def trace(self, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
        return _NOTHING_HELD

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        return {}

    def _do_nothing(self, *_: object, **__: object) -> None:
        pass

    inspect = compressed = check = begin = load = finish = _do_nothing
