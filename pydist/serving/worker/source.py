"""What one of the trainer's ranks knows of its model, beyond the layout, and tells the engines."""

import copy
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Self
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from pydist.copy.memory import CPU
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.layout import index_of
from pydist.core.models.names import unwrapped
from pydist.integrations.torch.shard_views import trainers_own
from pydist.integrations.transformers.same_function import config_text
from pydist.serving.protocol.calibration import WeightNames
from pydist.serving.protocol.unused import Untrained
from pydist.serving.worker.adapter_receiver import TrainerAdapter
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors, entries_of
from pydist.weights.binding.finite import largest_magnitudes
from pydist.weights.binding.modules import buffer_names
from pydist.weights.sharded_model import ShardedModel

_is_trained = attrgetter("requires_grad")


class TrainerModel:
    """The trainer's model, as a connection to engines needs it.

    Attributes:
        layout: The layout of the trainer's weights.
        skipped: The logical tensors that no engine is to get.
        device: Where this rank's weights are: the first GPU among them, or else the CPU.
        draft: The draft that is trained apart, if there is one.
        adapter: What the weights are, if they are a LoRA adapter's.
    """

    def __init__(
        self,
        model: ShardedModel,
        draft: ShardedModel | None = None,
        adapter: TrainerAdapter | None = None,
    ) -> None:
        self.adapter = adapter
        self.draft = None if draft is None else TrainerDraft(draft)
        self.layout = model.layout
        self.skipped = model.skipped
        self._pretrained = _pretrained_in(model.weights)
        self._shard = model.end.shard

        plain = model.plain(values=False)
        entries = {} if plain is None else entries_of(plain)
        devices = (value.device for value in entries.values() if isinstance(value, Tensor))
        self.device = next((device for device in devices if device.type == "cuda"), CPU)
        local_names = dict.fromkeys(local.name for local in self._shard.locals)
        self._buffers = buffer_names(model.weights, local_names)

        # Where nothing has a gradient, the weights change by other means, as an average's do.
        self._frozen: dict[str, nn.Parameter] = {}
        if adapter is None and _has_gradients(model.weights):
            for name, value in entries.items():
                if isinstance(value, nn.Parameter) and not value.requires_grad:
                    self._frozen[unwrapped(name)] = trainers_own(value)

    def skipping(self, names: Iterable[str]) -> Self:
        """The same model, with these logical tensors skipped too."""
        narrowed = copy.copy(self)
        narrowed.skipped = tuple(sorted({*self.skipped, *names}))
        return narrowed

    def live_config(self) -> str | None:
        """The JSON of the module's own config, which outranks one that was given to describe it."""
        return None if self._pretrained is None else config_text(self._pretrained.config)

    def untrained(self) -> Untrained:
        """The logical tensors that this rank holds as buffers, or as frozen parameters."""
        buffers = self._logical_names(self._buffers)
        return Untrained(buffers, self._logical_names(self._frozen))

    def has_thawed(self) -> bool:
        """Whether a parameter that was frozen is now trained."""
        if self.draft and self.draft.model.has_thawed():
            return True
        return any(map(_is_trained, self._frozen.values()))

    def forget_thawed(self) -> None:
        """Stop counting the parameters that are now trained as frozen."""
        if self.draft:
            self.draft.model.forget_thawed()
        self._frozen = {
            name: weight for name, weight in self._frozen.items() if not weight.requires_grad
        }

    def _logical_names(self, local_names: Iterable[str]) -> frozenset[str]:
        """The logical tensors that have pieces in these local tensors."""
        wanted = set(map(unwrapped, local_names))
        is_wanted = [unwrapped(local.name) in wanted for local in self._shard.locals]
        names = index_of(self.layout).names
        pieces = self._shard.pieces
        pairs = zip(pieces.tensor.tolist(), pieces.local.tolist(), strict=True)
        return frozenset(
            names[tensor] for tensor, local in pairs if is_wanted[local] and tensor != PADDING
        )

    def magnitudes(self, tensors: BoundTensors, watched: Sequence[WeightNames]) -> list[float]:
        """The largest magnitude in this rank's part of each set of logical tensors."""
        ids = index_of(self.layout).catalog.ids
        pieces = self._shard.pieces
        wanted = {ids[name] for names in watched for name in names}

        # A local tensor may fuse several logical ones, so each piece is measured apart.
        views = {}
        tensor_of = {}
        for row, tensor in enumerate(pieces.tensor.tolist()):
            if tensor in wanted:
                local = tensors.found[self._shard.locals[pieces.local[row]].name]
                from_offset = local.detach().reshape(-1)[pieces.offset[row] :]
                shape = pieces.shape[row].tolist()
                strides = pieces.strides[row].tolist()
                views[str(row)] = from_offset.as_strided(shape, strides)
                tensor_of[str(row)] = tensor

        largest = dict.fromkeys(wanted, 0.0)
        for key, magnitude in largest_magnitudes(views).items():
            largest[tensor_of[key]] = max(largest[tensor_of[key]], magnitude)
        return [max(largest[ids[name]] for name in names) for names in watched]


class TrainerDraft:
    """A draft that is trained apart from its target, and is sent with it in every update.

    Attributes:
        model: The draft, as a connection to engines needs it.
    """

    def __init__(self, sharded: ShardedModel) -> None:
        self.model = TrainerModel(sharded)
        self._sharded = sharded
        self._tensors: WeakKeyDictionary[BoundTensors, BoundTensors] = WeakKeyDictionary()
        """The draft's tensors by the target's of the same step, and for as long as those live."""

    def bind_beside(self, target: BoundTensors) -> None:
        """Find the draft's tensors, in the step in which the target has these."""
        self._tensors[target] = self._sharded.bind()

    def tensors_beside(self, target: BoundTensors) -> BoundTensors:
        """What `bind_beside` has found."""
        return self._tensors[target]

    def check(self, channel: Collective, target: BoundTensors, *, as_float16: bool) -> None:
        """Collective. Refuse in the draft's tensors what would be refused in the target's."""
        with self._sharded.checking(channel, lambda: self.tensors_beside(target)) as (_, tensors):
            outcome = "neither the draft nor its target was sent to any engine"
            self._sharded.require_finite(tensors, outcome, as_float16=as_float16)


def _pretrained_in(weights: object) -> Any:
    """The outermost transformers model in a module, which may be any wrapper around one."""
    modules = weights.modules() if isinstance(weights, nn.Module) else ()
    for module in modules:
        config = vars(module).get("config")
        if hasattr(config, "model_type") and hasattr(config, "to_dict"):
            return module
    return None


def _has_gradients(weights: object) -> bool:
    """Whether any parameter of a module or a mapping requires a gradient."""
    if isinstance(weights, nn.Module):
        return any(map(_is_trained, weights.parameters()))
    values = weights.values() if isinstance(weights, dict) else ()
    return any(isinstance(value, nn.Parameter) and value.requires_grad for value in values)
