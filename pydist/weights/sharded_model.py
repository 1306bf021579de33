"""`ShardedModel`: the one way in which a user's model comes into pydist.

`connect_engines`, `Publisher`, `save_checkpoint`, `save_state` and `load_state` all make one, and
so refuse the same models in the same words. Its checks come at two times:

1. When it is made, it unwraps the model, refuses placeholders such as ZeRO-3's, and finds the
   layout. A layout that the user gave is held against what the model knows of its own places.
2. At each step, `bind` looks the live tensors up and `checking` judges them: their shapes, dtypes
   and settings, that none is stale, that no weight is left out, and that replicas are equal.

Whether a NaN is a fault depends on where the weights go, so callers ask for `require_finite`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.partition import ceil_div
from pydist.core.geometry.pieces import PADDING
from pydist.core.job.messages import Ballot
from pydist.core.layouts.engines.megatron_live import require_same_places
from pydist.core.layouts.kinds.unsharded import worth_naming
from pydist.core.layouts.layout import Layout, digest_of, index_of, require_within
from pydist.core.models.adapter import AdapterSpec, LoraMode, checked_lora_mode, united_weights
from pydist.core.models.names import SkipPatterns, is_prediction_layer
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.planner import local_shard_of
from pydist.core.planning.rank_work import LocalShard
from pydist.core.planning.replicas import Replicas, replicas_of
from pydist.core.planning.schedule import STAGING_BYTES
from pydist.integrations.megatron import module as megatron
from pydist.integrations.megatron.adapter import MegatronAdapterReader
from pydist.integrations.megatron.layout import can_describe
from pydist.integrations.peft.adapter import LoraAdapter
from pydist.shell.collective import Collective, collective
from pydist.shell.groups import GroupLike
from pydist.weights.adapters import ScaleFolder, require_same_scales, view_of
from pydist.weights.binding.binding import BoundTensors, Weights, entries_of
from pydist.weights.binding.finite import first_fault, looks_like_a_mask
from pydist.weights.binding.liveness import refuse_placeholders
from pydist.weights.binding.modules import buffer_names, wrappers_own_buffers
from pydist.weights.describing import placed_entries, saved_config_json
from pydist.weights.discovery import discover_layout
from pydist.weights.heads import without_heads
from pydist.weights.placements import require_own_places
from pydist.weights.replicas import unequal_replicas, vote_on_replicas

_SAMPLE_NUMEL = 1 << 16
"""How much of each replicated box is compared: enough to tell two layers apart."""
_TENSORS_PER_STEP = 16
"""After the first step, replicas are compared in turns of about so many tensors."""


@dataclass(eq=False)
class _RankLayout:
    """A layout, and what follows from it for one rank whatever the values are."""

    layout: Layout
    rank: int
    replicas: Replicas | None = None
    """This rank's boxes of weights that another rank holds too. The first step lists them."""

    @cached_property
    def end(self) -> LocalShard:
        return local_shard_of(self.layout, self.rank)


class _RememberedLayout(NamedTuple):
    """The layout that a module had when it last came in."""

    facts: object
    """All that the layout was worked out from."""
    rank_layout: _RankLayout


_KEPT_LAYOUTS = 4
_remembered: WeakKeyDictionary[nn.Module, deque[_RememberedLayout]] = WeakKeyDictionary()
"""Each module's last layouts. Every save makes a `ShardedModel`, and to trace a model each time
would take longer than to copy its state."""


def _recall(module: nn.Module | None, facts: object) -> _RankLayout | None:
    """A module's remembered layout, if one was worked out from the same facts."""
    for remembered in () if module is None else tuple(_remembered.get(module, ())):
        if remembered.facts == facts:
            return remembered.rank_layout
    return None


def first_module(values: Iterable[object]) -> nn.Module | None:
    """The first module among values, of which some may be lists of Megatron's chunks."""
    for value in values:
        module = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(module, nn.Module):
            return module
    return None


class ShardedModel:
    """A user's model on this rank, with its layout on all ranks. Making one is collective.

    Args:
        channel: The call that takes the model in.
        weights: A module, a list of stages or a mapping; or None on a rank that holds nothing.
        layout: That of `weights`. By default it is read off them.
        model: As for `layout_of`.
        skip: Patterns of the tensors that are meant to be left out.
        lora: What a model that has a LoRA stands for: the plain model that computes the same
            ("merge"), the adapter alone ("adapter"), or itself (None).
        folds_scales: Whether `bind` gives each of an adapter's Bs times its scale.
        staging_bytes: The most memory that merging may take.
        side: What errors call the weights.

    Attributes:
        weights: As they were given, but with a list as one module, and without a skipped head.
        adapter: With lora="adapter", what that is. It is the same on all ranks.
        base: The model under a Megatron model's adapter. peft's is read off `weights` by name.
        skipped: The logical tensors that `skip` leaves out. They are the same on all ranks.
    """

    def __init__(
        self,
        channel: Collective,
        weights: Weights | Sequence[nn.Module] | None,
        *,
        layout: Layout | None = None,
        model: ModelSpec | None = None,
        skip: str | Iterable[str] = (),
        lora: LoraMode | None = None,
        folds_scales: bool = False,
        staging_bytes: int = STAGING_BYTES,
        side: str = "source",
    ) -> None:
        self._scale_folder = ScaleFolder() if folds_scales else None
        self._side = side
        self._steps = 0
        """How many steps have found the replicas equal."""
        owner = first_module([weights])

        with channel.all_or_raise() as ballot:
            self._skip = SkipPatterns(skip)
            self.weights: Weights | None = megatron.as_one_module(weights)
            if lora is not None and layout is None:
                self.weights = without_heads(self.weights, self._skip)
            model = _model_of(layout, model)
            lora = None if lora is None else checked_lora_mode(lora)
            ballot.vote("lora", lora)
            if lora == "adapter" and megatron.chunks_of(self.weights):
                ballot.vote("a Megatron adapter", True)
                lora = "merge"  # The layout of its base comes first.
            self._view = view_of(self.weights, lora, self._skip, staging_bytes)
            plain = self.plain(values=False)
            if isinstance(plain, LoraAdapter):
                ballot.vote("the adapter", plain.spec)
                # These two describe the base, whose tensors are not the adapter's.
                layout = model = None
            is_megatron = bool(megatron.chunks_of(plain))
            if layout and is_megatron and can_describe(layout.model):
                ballot.vote("can be read", True)
            entries = None if plain is None else placed_entries(plain)
            config = None if model else saved_config_json(plain)
            facts = (
                lora,
                entries,
                config,
                layout,
                model,
                self._skip,
                id(channel.group),
                channel.rank,
            )
            rank_layout = _recall(owner, facts)
            ballot.vote("remembered", digest_of(rank_layout.layout) if rank_layout else None)
            ballot.vote("the layout", digest_of(layout) if layout else None)
            ballot.vote("skip", self._skip.patterns)
        ballot.require_same("the layout")
        ballot.require_same("skip")
        ballot.require_same("lora")
        self.adapter = _agreed_adapter(ballot.values("the adapter", AdapterSpec))
        self.base: ShardedModel | None = None

        if ballot.values("a Megatron adapter", bool):
            base = ShardedModel(
                channel, plain, layout=layout, model=model, skip=self._skip.patterns
            )
            rank_layout = self._take_megatron_adapter(channel, base)
        # What one rank remembers holds only if no other rank's part has changed either.
        elif rank_layout is None or len(ballot.values("remembered", object)) > 1:
            can_be_read = bool(ballot.values("can be read", bool))
            found = self._find_layout(channel, plain, layout, model, can_be_read)
            rank_layout = _RankLayout(found, channel.rank)
            if owner is not None:
                kept = _remembered.setdefault(owner, deque(maxlen=_KEPT_LAYOUTS))
                kept.appendleft(_RememberedLayout(facts, rank_layout))
        self._rank_layout = rank_layout
        self.skipped = self._agree_on_skipped(channel)

    @property
    def layout(self) -> Layout:
        """The layout of the weights on all ranks."""
        return self._rank_layout.layout

    @property
    def end(self) -> LocalShard:
        """This rank's part of the layout."""
        return self._rank_layout.end

    def _take_megatron_adapter(self, channel: Collective, base: "ShardedModel") -> _RankLayout:
        """Stand for the LoRA of a Megatron model, whose place follows from the base's layout."""
        module = self.weights if isinstance(self.weights, nn.Module) else None
        reader = MegatronAdapterReader(channel, module, base.layout, self._skip)
        self.base = base
        self.adapter = reader.spec
        self._view = lambda *, values: reader.read()
        return _RankLayout(reader.layout, channel.rank)

    def _find_layout(
        self,
        channel: Collective,
        plain: Weights | None,
        given: Layout | None,
        model: ModelSpec | None,
        can_be_read: bool,
    ) -> Layout:
        """Read the layout off the weights, or check the one that is given. Collective.

        `can_be_read` says that the weights are a Megatron model whose layout can be read though it
        is given, so that the two can be compared in full.
        """
        if given is None:
            return discover_layout(channel, plain, model, self._skip)
        live = discover_layout(channel, plain, model, self._skip) if can_be_read else None
        with channel.all_or_raise():
            require_within(given, channel.size)
            if plain is not None and live is not None:
                require_same_places(given, live, channel.rank)
            elif plain is not None:
                require_own_places(plain, given, channel.rank)
        return given

    def _agree_on_skipped(self, channel: Collective) -> tuple[str, ...]:
        """The logical tensors that `skip` leaves out. Collective.

        A pattern may match a logical name, or the name that only one rank has for the tensor.
        """
        if not self._skip.patterns:
            return ()
        with channel.all_or_raise() as ballot:
            names = index_of(self.layout).names
            held = self._logical_tensors_in(self._skip.matches)
            ballot.vote("skipped", sorted(names[number] for number in held))
        skipped = set(filter(self._skip.matches, names))
        return tuple(sorted(skipped.union(*ballot.values("skipped", list[str]))))

    def _logical_tensors_in(self, is_chosen: Callable[[str], bool]) -> set[int]:
        """The numbers of the logical tensors that the chosen local tensors hold a part of."""
        shard = self.end.shard
        chosen = np.array([is_chosen(local.name) for local in shard.locals], bool)
        numbers = shard.pieces.tensor[chosen[shard.pieces.local]]
        return set(numbers.tolist()) - {PADDING}

    def plain(self, *, values: bool = True) -> Weights | None:
        """The weights as `lora` asks for them. Collective if sharded adapters are merged.

        Without `values`, merged weights have only their shapes and placements.
        """
        return self._view(values=values)

    def bind(self) -> BoundTensors:
        """This step's tensors, once they are found to fit the layout. Collective as `plain` is."""
        plain = self.plain()
        try:
            tensors = BoundTensors(plain, self.end, self._side)
        except PydistError:
            # A model can turn into placeholders after it came in. That is the better message.
            if plain is not None:
                refuse_placeholders(entries_of(plain))
            raise
        tensors.check_settings()
        if not isinstance(plain, LoraAdapter):
            return tensors
        if self._scale_folder is None:
            require_same_scales(plain)
            return tensors
        folded = self._scale_folder.fold(tensors.found, plain.scales)
        return BoundTensors(folded, self.end, self._side)

    @contextmanager
    def checking(
        self,
        channel: Collective,
        bind: Callable[[], BoundTensors] | None = None,
        *,
        is_served: bool = False,
    ) -> Iterator[tuple[Ballot, BoundTensors]]:
        """Collective. Judges this step's tensors, in one ballot with the caller's own votes.

        Args:
            channel: The call that is about to read the tensors.
            bind: Gives the tensors, if the caller has bound them already.
            is_served: Whether they go to engines, which generate the same without any
                prediction layers.
        """
        with channel.all_or_raise() as ballot:
            tensors = (bind or self.bind)()
            self._require_all_placed(tensors, is_served)
            self._vote_on_replicas(ballot, tensors)
            yield ballot, tensors
        self._require_equal_replicas(ballot)

    def checked(
        self, channel: Collective, bind: Callable[[], BoundTensors] | None = None
    ) -> BoundTensors:
        """`checking`, for a caller that has no votes of its own."""
        with self.checking(channel, bind) as (_, tensors):
            return tensors

    def left_out(self, tensors: BoundTensors) -> list[str]:
        """The entries that have no place in the layout, and that nobody meant to leave out."""
        of_wrappers = wrappers_own_buffers(self.weights)
        unplaced = (str(name) for name in tensors.unplaced() if name not in of_wrappers)
        names = (name for name in unplaced if not name.endswith("_extra_state"))
        return [name for name in worth_naming(names) if not self._skip.matches(name)]

    def _require_all_placed(self, tensors: BoundTensors, is_served: bool) -> None:
        """Refuse parameters that the layout has no place for, such as a head that was added."""
        if not tensors.extras:
            return
        strays = tensors.stray_parameters()
        if not isinstance(self.weights, nn.Module):
            # A state dict has lost the difference between its parameters and its buffers.
            buffers = buffer_names(self.weights, tensors.extras)
            left_out = (name for name in self.left_out(tensors) if name not in buffers)
            strays += [name for name in left_out if _is_weight(tensors.extras.get(name))]
        strays = [name for name in dict.fromkeys(strays) if not self._skip.matches(name)]
        if is_served:
            strays = [name for name in strays if not is_prediction_layer(name)]
        if strays:
            raise PydistError(
                f"the layout has no place for the parameters {abbreviate(strays)}, which would "
                "be lost; take the model in again now that it has them, or name them in skip= if "
                "that is meant"
            )

    def _vote_on_replicas(self, ballot: Ballot, tensors: BoundTensors) -> None:
        """Vote checksums of the replicated boxes whose turn it is at this step."""
        if self._rank_layout.replicas is None:
            self._rank_layout.replicas = self._list_replicas(tensors)
        boxes, views = self._rank_layout.replicas
        if not len(boxes):
            return
        # A layout that is wrong shows in the first step. Later steps watch for replicas that
        # drift apart, and take turns so that they cost little.
        tensor_count = len(index_of(self.layout).names)
        turns = ceil_div(tensor_count, _TENSORS_PER_STEP) if self._steps else 1
        tensor_numbers = boxes[:, 0]
        is_due = tensor_numbers % turns == self._steps % turns
        due = Replicas(boxes[is_due], views[is_due])
        vote_on_replicas(ballot, due, tensors.memory, Scratch(), _SAMPLE_NUMEL)

    def _list_replicas(self, tensors: BoundTensors) -> Replicas:
        """This rank's boxes that another rank holds too, less buffers and skipped tensors."""
        index = index_of(self.layout)
        # Buffers are exempt: each replica has BatchNorm statistics of its own, for one.
        buffers = buffer_names(self.weights, tensors.found)
        # There is a flag for each logical tensor, and a last one that PADDING finds.
        is_compared = np.ones(len(index.names) + 1, bool)
        is_compared[[PADDING, *self._logical_tensors_in(buffers.__contains__)]] = False
        is_compared[[index.catalog.ids[name] for name in self.skipped]] = False
        return replicas_of(index, self.end.shard, is_compared)

    def _require_equal_replicas(self, ballot: Ballot) -> None:
        """Refuse replicas whose voted checksums differ, and count the step if none do."""
        unequal = unequal_replicas(ballot, index_of(self.layout))
        if unequal:
            first, second = next(iter(unequal.values()))
            raise PydistError(
                f"{abbreviate(unequal)} differs between ranks {first} and {second}, which the "
                "layout calls replicas, so one of the two would be lost. Pipeline stages must give "
                "their layers different names, and shards need DTensors or a layout=. If one "
                "rank's model is meant, give a group= of that rank alone"
            )
        self._steps += 1

    def may_be_infinite(self, tensors: BoundTensors, name: str) -> bool:
        """Whether a local tensor is a mask or a bound: a buffer, or a single number."""
        tensor = tensors.found[name]
        is_one_number = tensor.numel() == 1 and not self._is_cut(name)
        if is_one_number or name in buffer_names(self.weights, {name: tensor}):
            return True
        return not isinstance(self.weights, nn.Module) and looks_like_a_mask(name, tensor)

    def _is_cut(self, name: str) -> bool:
        """Whether a local tensor is a part of a logical tensor that has several elements."""
        logical_names = index_of(self.layout).names
        numbers = self._logical_tensors_in(name.__eq__)
        shapes = (self.layout.model.shapes[logical_names[number]] for number in numbers)
        return any(math.prod(shape) > 1 for shape in shapes)

    def require_finite(
        self, tensors: BoundTensors, outcome: str, *, as_float16: bool = False
    ) -> None:
        """Refuse a NaN, and an infinity in anything but a mask or a bound.

        Args:
            tensors: From `bind`.
            outcome: Ends the message, as in "no engine was updated".
            as_float16: Whether the values are about to be cast to float16.
        """
        named = tensors.found
        if self._skip.patterns:
            named = {name: tensor for name, tensor in named.items() if not self._skip.matches(name)}
        fault = first_fault(
            named, lambda name: self.may_be_infinite(tensors, name), as_float16=as_float16
        )
        if fault:
            raise PydistError(f"{fault}, so {outcome}")


def layout_of(
    weights: Weights | Sequence[nn.Module] | None,
    *,
    model: ModelSpec | None = None,
    group: GroupLike | None = None,
) -> Layout:
    """The layout of live weights, read off their DTensor placements. Collective.

    The logical tensors of a transformers model are those that `save_pretrained` would write. A
    Megatron model, or a list of its chunks, needs `model`. It gives a `MegatronLayout` if that has
    a family, and otherwise what a trace of Megatron-Bridge's mappings shows.

    Args:
        weights: A module or a mapping of tensors, or None on a rank that holds nothing.
            Plain tensors count as replicated.
        model: Gives the tensors its logical names, as the engine layouts need.
        group: By default the default process group.

    Raises:
        PydistError: A placement cannot be expressed, or the tensors do not fit `model`. Or a
            Megatron model has a setting that contradicts `model`'s config.
        RankError: Another rank failed.

    Example:
        >>> pydist.layout_of(torch.nn.Linear(3, 2)).shapes(0)
        {'weight': (2, 3), 'bias': (2,)}
    """
    with collective(group, "layout_of") as channel:
        return ShardedModel(channel, weights, model=model).layout


def _agreed_adapter(parts: Sequence[AdapterSpec]) -> AdapterSpec | None:
    """One adapter from the ranks' distinct descriptions. Pipeline stages each describe a part."""
    if not parts:
        return None
    weights = united_weights(part.weights for part in parts)
    beyond_lora = next((part.beyond_lora for part in parts if part.beyond_lora), None)
    whole = {"weights": weights, "beyond_lora": beyond_lora}
    return parts[0].model_copy(update=whole)


def _model_of(layout: Layout | None, model: ModelSpec | None) -> ModelSpec | None:
    """The model that the two arguments give, which must not contradict each other."""
    if layout is None:
        return model
    if not isinstance(layout, Layout):
        raise PydistError(f"layout must be a Layout, as from layout_of, not {layout!r:.60}")
    if model not in (None, layout.model):
        raise PydistError("model is not the layout's model; give only the layout")
    return layout.model


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
