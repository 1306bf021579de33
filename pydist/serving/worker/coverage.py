"""Learns the workers' layout from their loaders, and proves that it matches the trainer's tensors.

The proof has two directions. Nothing in the engine may stay stale: a trace shows what the trainer's
tensors fill, and what else must be filled shows in a second trace, of the checkpoint that the
engine's own config describes. And nothing that is trained may be lost: each tensor that no worker
loads must be one that `protocol/unused.py` can spare, or that the user has named in `skip=`.

Here a *tensor* is a logical tensor of the trainer, and a *weight* is a parameter or a buffer of a
worker. A tensor is *computed* if the loader does arithmetic on it, so that it cannot be traced and
is sent whole. It is *rejected* if the loader raises at its name.

In the collective functions, `receiver` is None on the trainer's ranks.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from pydist.core.dtypes import CASTABLE, itemsize
from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.job.messages import Ballot
from pydist.core.layouts.kinds.traced import ShardMetadata, traced_layout, with_codes
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.names import is_prediction_layer
from pydist.core.models.quantized import quantized_like, quantized_names
from pydist.core.models.spec import ModelSpec, catalog_of, model_with, model_without
from pydist.core.values import EMPTY
from pydist.serving.protocol.steps import UnfitError
from pydist.serving.protocol.unused import Untrained, missed
from pydist.serving.worker.receiver import Receiver
from pydist.shell.collective import Collective
from pydist.weights.tracing.loaders import needing_values

_TENSORS = "tensors"
"""The name by which `allow_different` accepts what cannot be proven."""
_UNPROVEN = f"If the trainer has all that the engine needs, pass allow_different=['{_TENSORS}']"


class ProofOptions(NamedTuple):
    """What the proof takes into account, beside the model. It is the same on all ranks."""

    untrained: Untrained = Untrained()
    allow_different: tuple[str, ...] = ()


_STRICT = ProofOptions()


class LoaderTrace(NamedTuple):
    """Where one worker's loader puts a model's tensors."""

    kept: ModelSpec
    """The tensors that the loader only moves."""
    holding: ShardMetadata
    """The worker's weights, and the pieces of `kept` in them."""

    @property
    def _pieces(self) -> Pieces:
        # A piece's row has three numbers, and then three more for each dim.
        row_width = 3 + 3 * catalog_of(self.kept).ndim
        pieces = Pieces(self.holding.pieces.of_width(row_width))
        return pieces[pieces.tensor != PADDING]

    def filled(self) -> Counter[str]:
        """How many elements of each weight come from a tensor."""
        pieces = self._pieces
        counts = Counter[str]()
        for local, numel in zip(pieces.local.tolist(), pieces.shape.prod(1).tolist(), strict=True):
            counts[self.holding.tensors[local].name] += numel
        return counts

    def uncoded(self) -> list[str]:
        """The plain tensors that the loader would cast into a quantised weight."""
        quantized = {weight.name for weight in self.holding.tensors if itemsize(weight.dtype) == 1}
        return sorted(
            name
            for name in self.sources(quantized)
            if self.kept.dtype_of(name) in CASTABLE and "_scale" not in name
        )

    def loads(self) -> set[tuple[str, str]]:
        """The pairs of a tensor and a weight that it goes into."""
        pieces = self._pieces
        tensor_names = catalog_of(self.kept).names
        weights = self.holding.tensors
        pairs = zip(pieces.tensor.tolist(), pieces.local.tolist(), strict=True)
        return {(tensor_names[tensor], weights[local].name) for tensor, local in pairs}

    def sources(self, weights: Set[str] | None = None) -> set[str]:
        """The tensors that go into those weights, or into any."""
        return {tensor for tensor, weight in self.loads() if weights is None or weight in weights}


def partly_filled(holding: ShardMetadata) -> set[str]:
    """The weights of which the loader leaves some elements as they were."""
    # Column 1 has the weight's number. A slice, unlike an index, also suits an empty matrix.
    numbers = holding.untouched.rows[:, 1:2].ravel().tolist()
    return {holding.tensors[number].name for number in numbers}


def without(model: ModelSpec, names: Collection[str]) -> ModelSpec:
    """The model less some tensors, with its config."""
    if not names:
        return model
    return model_without(model, names).model_copy(update={"config_json": model.config_json})


def trace_with_skips(receiver: Receiver, model: ModelSpec, computed: set[str]) -> LoaderTrace:
    """Trace the loader without the `computed` tensors. Any more that it finds are added there."""
    while True:
        kept = model_without(model, [name for name in model.shapes if name in computed])
        try:
            return LoaderTrace(kept, receiver.trace(model, kept))
        except PydistError as error:
            names = needing_values(error)
            if computed.issuperset(names):
                raise
            computed.update(names)


def _group_by_kind(names: Iterable[str]) -> Iterable[list[str]]:
    """The names in groups, each of which differs only in the numbers of layers and experts."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
    return kinds.values()


def loaded_by(receiver: Receiver, model: ModelSpec) -> set[str]:
    """The tensors that this worker's loader takes. It raises if the loader does."""
    computed: set[str] = set()
    trace = trace_with_skips(receiver, receiver.compressed(model) or model, computed)
    return {_weight_of(part, model) for part in trace.sources() | computed}


def _name_error_behind(error: BaseException) -> BaseException | None:
    """The loader's own error behind a failed trace, if it is of a kind that a name can cause."""
    while isinstance(error, PydistError) and error.__cause__:
        error = error.__cause__
    is_lookup = isinstance(error, KeyError | ValueError | AttributeError)
    return error if is_lookup and not isinstance(error, PydistError) else None


def rejected_by(receiver: Receiver, model: ModelSpec) -> list[str]:
    """The tensors at whose names this worker's loader raises, as vLLM's does at a value head."""
    try:
        loaded_by(receiver, model)
    except PydistError as error:
        if not _name_error_behind(error):
            return []
    else:
        return []

    # Loaders read ahead, so the tensor at which one fails need not be the cause. Each kind of
    # tensor that is foreign to the engine's architecture is tried alone.
    native = receiver.checkpoint.shapes if receiver.checkpoint else EMPTY
    rejected = []
    for names in _group_by_kind(name for name in model.shapes if name not in native):
        try:
            loaded_by(receiver, model_with(model, names))
        except PydistError as error:
            if _name_error_behind(error):
                rejected += names
    return rejected


def _refuse_needed(receiver: Receiver, model: ModelSpec, skipped: Collection[str]) -> None:
    """Refuse to skip a tensor that the engine loads.

    An engine cannot keep a weight through an update: kernels repack it, and a sleep loses it.
    """
    needed = []
    for names in _group_by_kind(skipped):
        try:
            if loaded_by(receiver, model_with(model, names)):
                needed += names
        except PydistError:
            # A tensor that the loader will not take is just what `skip` is for.
            continue
    if needed:
        raise PydistError(
            f"skip= leaves out {abbreviate(needed)}, which it loads and would have stale; "
            "narrow the patterns to tensors that the engine has no place for"
        )


def agree_on_tensors(
    channel: Collective,
    receiver: Receiver | None,
    model: ModelSpec,
    skipped: Collection[str],
    options: ProofOptions,
) -> ModelSpec:
    """Collective. What is sent of the trainer's model: all but the skipped and the rejected."""
    wanted = without(model, skipped)
    with channel.all_or_refuse(UnfitError) as ballot:
        if receiver:
            _refuse_needed(receiver, model, skipped)
            ballot.vote("rejected", rejected_by(receiver, wanted))
    rejected = set[str]().union(*ballot.values("rejected", list[str]))
    if rejected:
        with channel.all_or_refuse(UnfitError):
            if receiver:
                _refuse_misplaced(wanted, sorted(rejected))
                _refuse_missed(receiver, wanted, rejected, options)
    return without(wanted, rejected)


def _prove_nothing_stale(
    receiver: Receiver, model: ModelSpec, own: LoaderTrace, computed: Set[str]
) -> bool:
    """Refuse a trainer that fills less than the engine's own checkpoint would.

    Names differ between stored forms, so the numbers of elements decide. Returns False if the
    engine's checkpoint is unknown or cannot be traced, and nothing is proven.
    """
    if receiver.checkpoint is None:
        return False
    checkpoint = receiver.compressed(receiver.checkpoint) or receiver.checkpoint
    absent = checkpoint.shapes.keys() - model.shapes.keys()
    if not absent:
        return True

    checkpoint_computed = set(computed)
    try:
        checkpoint_trace = trace_with_skips(receiver, checkpoint, checkpoint_computed)
    except PydistError:
        return False
    short_weights = (checkpoint_trace.filled() - own.filled()).keys()
    missing = checkpoint_trace.sources(short_weights)
    if computed <= checkpoint.shapes.keys():
        missing |= checkpoint_computed
    if missing & absent:
        raise PydistError(
            f"it loads {abbreviate(sorted(missing & absent))}, which the trainer lacks"
        )
    return True


def _refuse_misplaced(model: ModelSpec, unused: list[str]) -> None:
    """Refuse unused tensors that point to another model, and not to a spare part of this one."""
    used = model.shapes.keys() - unused
    if not used:
        raise PydistError(
            f"it loads none of the trainer's tensors, such as {abbreviate(unused, 3)}. If the "
            'trainer holds the model beside a head, name that head, as in skip="v_head.*"'
        )
    biases = [
        name
        for name in unused
        if name.endswith(".bias") and name.removesuffix("bias") + "weight" in used
    ]
    if biases:
        raise PydistError(f"its layers have no place for the trainer's {abbreviate(biases)}")


def _refuse_missed(
    receiver: Receiver, model: ModelSpec, unused: Iterable[str], options: ProofOptions
) -> None:
    """Refuse unused tensors that the engine would be wrong without."""
    names = missed(unused, model, options.untrained, receiver.checkpoint)
    if names:
        raise PydistError(
            f"it has no place for the trainer's {abbreviate(names)}, and would generate without "
            "what they learn. If no engine is to get them, say so with "
            f"skip={_skip_patterns(model, names)} (--skip on the command line)"
        )


def _skip_patterns(model: ModelSpec, names: list[str]) -> list[str]:
    """A few patterns that match those of the model's tensors, and no others."""
    others = model.shapes.keys() - names
    other_modules = {name.partition(".")[0] for name in others}
    patterns = []
    for name in names:
        module, dot, _ = name.partition(".")
        patterns.append(f"{module}.*" if dot and module not in other_modules else name)
    return list(dict.fromkeys(patterns))[:6]


def _refuse_stale(
    receiver: Receiver,
    model: ModelSpec,
    own: LoaderTrace,
    computed: Set[str],
    unused: list[str],
    options: ProofOptions,
) -> None:
    """Refuse a trace that leaves a weight of this worker stale."""
    is_proven = _prove_nothing_stale(receiver, model, own, computed)
    receiver.check(model, own.holding, set(unused), is_whole=not computed, is_proven=is_proven)
    if is_proven or computed or _TENSORS in options.allow_different:
        return
    gaps = sorted(partly_filled(own.holding))
    if gaps:
        raise PydistError(f"the trainer fills only a part of its {abbreviate(gaps)}. {_UNPROVEN}")


def _prove_by_names(
    receiver: Receiver, model: ModelSpec, reason: str, options: ProofOptions
) -> None:
    """For a loader that cannot be traced, the trainer must have the tensors of its checkpoint."""
    if _TENSORS in options.allow_different:
        return
    checkpoint = receiver.checkpoint
    if checkpoint is None:
        raise PydistError(f"pydist cannot tell which weights it loads: {reason}. {_UNPROVEN}")

    trainer_names = {*model.shapes, *model.tied}
    absent = [name for name in checkpoint.shapes if name not in trainer_names]
    absent = [name for name in absent if not is_prediction_layer(name)]
    extra = [name for name in model.shapes if name not in checkpoint.shapes]
    if _numel(checkpoint.shapes, absent) == _numel(model.shapes, extra):
        # The two sides differ at most in the stored form, as in whether experts are stacked.
        return
    if absent:
        raise PydistError(
            f"its model has {abbreviate(absent)}, which the trainer lacks. {_UNPROVEN}"
        )
    _refuse_missed(receiver, model, extra, options)


def _numel(shapes: Mapping[str, tuple[int, ...]], names: Iterable[str]) -> int:
    return sum(math.prod(shapes[name]) for name in names)


def _weight_of(part: str, model: ModelSpec) -> str:
    """The plain tensor of which a compressed checkpoint's tensor is the codes or a scale."""
    without_suffix = part.rpartition("_")[0]
    module = part.rpartition(".")[0]
    candidates = (part, without_suffix, f"{module}.weight")
    return next((name for name in candidates if name in model.shapes), part)


def prove_compressed(
    channel: Collective,
    receiver: Receiver | None,
    model: ModelSpec,
    options: ProofOptions = _STRICT,
) -> None:
    """Collective. The proof for workers that quantise whole tensors before they load them."""
    computed: set[str] = set()
    with channel.all_or_refuse(UnfitError) as ballot:
        stored = receiver.compressed(model) if receiver else None
        if receiver and stored:
            own = trace_with_skips(receiver, stored, computed)
            uncoded = own.uncoded()
            if uncoded:
                raise PydistError(
                    f"it holds {abbreviate(uncoded)} quantised, and its config does not say how"
                )
            parts = own.sources() | computed
            ballot.vote("loaded", sorted({_weight_of(part, model) for part in parts}))

    loaded = set[str]().union(*ballot.values("loaded", set[str]))
    unused = [name for name in model.shapes if name not in loaded]
    with channel.all_or_refuse(UnfitError):
        _refuse_misplaced(model, unused)
        if receiver and stored:
            _refuse_stale(receiver, stored, own, computed, unused, options)
            _refuse_missed(receiver, model, unused, options)


def _trace_once(
    channel: Collective,
    receiver: Receiver | None,
    model: ModelSpec,
    computed: Set[str],
    *,
    is_direct: bool,
) -> tuple[LoaderTrace | None, Ballot]:
    """Collective. Each worker traces its loader. Returns this rank's trace, and all the votes."""
    own = None
    with channel.all_or_refuse(UnfitError) as ballot:
        try:
            if receiver:
                own_computed = set(computed)
                own = trace_with_skips(receiver, model, own_computed)
                ballot.vote("holding", own.holding)
                ballot.vote("computed", sorted(own_computed))
                ballot.vote("scheme", receiver.scheme())
        except PydistError as error:
            # Only a worker that takes plain tensors through its loader can do without a trace.
            if is_direct or (receiver and receiver.scheme()):
                raise
            ballot.vote("untraceable", str(error))
    return own, ballot


def trace_workers(
    channel: Collective,
    receiver: Receiver | None,
    model: ModelSpec,
    options: ProofOptions = _STRICT,
    *,
    is_direct: bool,
) -> tuple[Layout | None, BlockFp8 | None]:
    """Collective. The workers' layout, of the model's tensors that every loader only moves.

    Unless `is_direct`, the trace serves only as a proof. The first trace of an engine in block FP8
    shows which weights it holds so, and the scheme that is returned names them.
    """
    plain = model
    computed: set[str] = set()
    while True:
        own, ballot = _trace_once(channel, receiver, model, computed, is_direct=is_direct)
        reasons = ballot.values("untraceable", str)
        if reasons:
            with channel.all_or_refuse(UnfitError):
                if receiver:
                    _prove_by_names(receiver, plain, reasons[0], options)
            return None, None

        # A tensor that one worker computes with goes whole to all, so all trace again without it.
        computed_votes = ballot.values("computed", set[str])
        computed.update(*computed_votes)
        # Equal votes count once, so there is one if the workers agree.
        if len(computed_votes) > 1:
            continue

        holdings = ballot.values("holding", ShardMetadata)
        kept = model_without(model, [name for name in model.shapes if name in computed])
        schemes = ballot.values("scheme", BlockFp8 | None)  # type: ignore[arg-type]
        if len(schemes) > 1:
            raise PydistError("the workers are not all quantised alike")
        scheme = schemes[0]
        coded = with_codes(kept, holdings, scheme) if scheme else kept
        if coded is kept:
            break
        # The workers hold some weights in block FP8, so trace again with codes and scales.
        model = quantized_like(model, coded)

    loaded: set[str] = set()
    for holding in holdings:
        loaded |= LoaderTrace(kept, holding).sources()
    unused = [name for name in kept.shapes if name not in loaded]
    with channel.all_or_refuse(UnfitError) as ballot:
        _refuse_misplaced(kept, unused)
        if receiver and own:
            _refuse_stale(receiver, plain, own, computed, unused, options)
            _refuse_missed(receiver, plain, plain.shapes.keys() & unused, options)
            ballot.vote("holder", (channel.rank, holdings.index(own.holding)))

    holders = dict(ballot.values("holder", tuple[int, int]))
    if scheme:
        scheme = scheme.model_copy(update={"only": quantized_names(model)})
    # Making the layout also proves that no FP8 block is cut, so it is made for any scheme.
    layout = traced_layout(kept, holdings, holders) if is_direct or scheme else None
    return (layout if is_direct else None), scheme
