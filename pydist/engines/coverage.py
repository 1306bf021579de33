"""Learns the workers' layout from their loaders, and proves that the trainer leaves nothing stale.

A trace shows what the trainer's tensors fill. What else must be filled shows in a second trace, of
the checkpoint that the engine's own config describes.
"""

from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from pydist.core.dtypes import CASTABLE, itemsize
from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.layouts.kinds.traced import Holding, traced_layout, with_codes
from pydist.core.layouts.layout import Layout
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.quantized import quantized_like, quantized_names
from pydist.core.models.spec import ModelSpec, catalog_of, model_without
from pydist.engines.receiver import Receiver
from pydist.shell.group.channel import Channel
from pydist.tensors.warning import warn
from pydist.tensors.weights.tracing import needing_values


class Trace(NamedTuple):
    kept: ModelSpec
    """The tensors that the loader only moves."""
    holding: Holding

    @property
    def _pieces(self) -> Pieces:
        pieces = Pieces(self.holding.pieces.of_width(3 + 3 * catalog_of(self.kept).ndim))
        return pieces[pieces.tensor != PADDING]

    def filled(self) -> Counter[str]:
        """How many elements of each weight come from a tensor."""
        pieces, counts = self._pieces, Counter[str]()
        for local, numel in zip(pieces.local.tolist(), pieces.shape.prod(1).tolist(), strict=True):
            counts[self.holding.tensors[local].name] += numel
        return counts

    def uncoded(self) -> list[str]:
        """Plain tensors that the loader would cast into a quantised weight."""
        held, model = self.holding.tensors, self.kept
        sources = self.sources({each.name for each in held if itemsize(each.dtype) == 1})
        return sorted(x for x in sources if model.dtype_of(x) in CASTABLE and "_scale" not in x)

    def loads(self) -> set[tuple[str, str]]:
        """Each tensor, with each weight that it goes into."""
        pieces, names, held = self._pieces, catalog_of(self.kept).names, self.holding.tensors
        pairs = zip(pieces.tensor.tolist(), pieces.local.tolist(), strict=True)
        return {(names[tensor], held[local].name) for tensor, local in pairs}

    def sources(self, weights: Set[str] | None = None) -> set[str]:
        """The tensors that go into those weights, or into any."""
        return {tensor for tensor, weight in self.loads() if weights is None or weight in weights}


def trace_with_skips(receiver: Receiver, model: ModelSpec, skipped: set[str]) -> Trace:
    """Tensors that the loader does arithmetic on are added to `skipped`."""
    while True:
        kept = model_without(model, [name for name in model.shapes if name in skipped])
        try:
            return Trace(kept, receiver.trace(model, kept))
        except PydistError as error:
            if skipped.issuperset(names := needing_values(error)):
                raise
            skipped.update(names)


def _prove_nothing_stale(
    receiver: Receiver, model: ModelSpec, ours: Trace, skipped: Set[str]
) -> bool:
    """Returns whether it could tell. Names differ between stored forms, so elements decide."""
    if (checkpoint := receiver.checkpoint) is None:
        return False
    checkpoint = receiver.compressed(checkpoint) or checkpoint
    if not (absent := checkpoint.shapes.keys() - model.shapes.keys()):
        return True
    try:
        theirs = trace_with_skips(receiver, checkpoint, their_skipped := set(skipped))
    except PydistError:
        return False
    short = (theirs.filled() - ours.filled()).keys()
    missing = theirs.sources(short) | (
        their_skipped if skipped <= checkpoint.shapes.keys() else set()
    )
    if missing := missing & absent:
        raise PydistError(f"it loads {some(sorted(missing))}, which the trainer lacks")
    return True


def _refuse_unused(model: ModelSpec, unused: list[str]) -> None:
    used = model.shapes.keys() - unused
    if not used:
        raise PydistError(f"it loads none of the trainer's tensors, such as {some(unused, 3)}")
    if biases := [n for n in unused if n.endswith(".bias") and f"{n[:-4]}weight" in used]:
        raise PydistError(f"its layers have no place for the trainer's {some(biases)}")


def _check(
    receiver: Receiver, model: ModelSpec, own: Trace, skipped: Set[str], unused: list[str]
) -> None:
    is_proven = _prove_nothing_stale(receiver, model, own, skipped)
    receiver.check(model, own.holding, set(unused), is_whole=not skipped, is_proven=is_proven)
    gaps = {own.holding.tensors[i].name for i in own.holding.untouched.rows[:, 1:2].ravel()}
    if gaps and not (is_proven or skipped):
        warn(f"the trainer fills only a part of {some(sorted(gaps))}")


def _weight_of(part: str, model: ModelSpec) -> str:
    names = part, part.rpartition("_")[0], f"{part.rpartition('.')[0]}.weight"
    return next((name for name in names if name in model.shapes), part)


def prove_compressed(channel: Channel, receiver: Receiver | None, model: ModelSpec) -> None:
    """Collective. For workers that compress whole tensors before their loaders get them."""
    with channel.together() as ballot:
        if receiver and (stored := receiver.compressed(model)):
            own = trace_with_skips(receiver, stored, skipped := set[str]())
            if uncoded := own.uncoded():
                raise PydistError(
                    f"it holds {some(uncoded)} quantised, and its config does not say how"
                )
            parts = own.sources() | skipped
            ballot.vote("loaded", sorted({_weight_of(part, model) for part in parts}))
    loaded = set[str]().union(*ballot.values("loaded", set[str]))
    _refuse_unused(model, unused := [name for name in model.shapes if name not in loaded])
    with channel.together():
        if receiver and stored:
            _check(receiver, stored, own, skipped, unused)
    if unused and not receiver:
        warn(f"the engine does not load {some(unused)}")


def trace_workers(
    channel: Channel, receiver: Receiver | None, model: ModelSpec, *, is_direct: bool
) -> tuple[Layout | None, BlockFp8 | None]:
    """Collective. The workers' layout, of the model's tensors that every loader only moves.

    Unless `is_direct`, the trace serves only as a proof. The first trace of an engine in block FP8
    shows which weights it holds so, and the scheme that is returned names them.
    """
    skipped, own, plain = set[str](), None, model
    while True:
        with channel.together() as ballot:
            try:
                if receiver:
                    own = trace_with_skips(receiver, model, its_skipped := set(skipped))
                    ballot.vote("holding", own.holding)
                    ballot.vote("skipped", sorted(its_skipped))
                    ballot.vote("scheme", receiver.scheme())
            except PydistError as error:
                if is_direct or (receiver and receiver.scheme()):
                    raise
                ballot.vote("untraceable", str(error))
        for reason in ballot.values("untraceable", str)[:1]:
            if not receiver:
                warn(f"pydist cannot tell whether the trainer lacks a weight: {reason}")
            return None, None
        if len(each_skipped := ballot.values("skipped", set[str])) > 1:
            skipped.update(*each_skipped)
            continue
        skipped, holdings = each_skipped[0], ballot.values("holding", Holding)
        kept = model_without(model, [name for name in model.shapes if name in skipped])
        if len(schemes := ballot.values("scheme", BlockFp8 | None)) > 1:  # type: ignore[arg-type]
            raise PydistError("the workers are not all quantised alike")
        if not schemes[0] or (coded := with_codes(kept, holdings, schemes[0])) is kept:
            break
        model = quantized_like(model, coded)
    loaded = set().union(*(Trace(kept, holding).sources() for holding in holdings))
    unused = [name for name in kept.shapes if name not in loaded]
    _refuse_unused(kept, unused)
    with channel.together() as ballot:
        if receiver and own:
            _check(receiver, plain, own, skipped, unused)
            ballot.vote("holder", (channel.rank, holdings.index(own.holding)))
    if unused and not receiver:
        warn(f"the engine does not load {some(unused)}")
    holders = dict(ballot.values("holder", tuple[int, int]))
    scheme = schemes[0] and schemes[0].model_copy(update={"only": quantized_names(model)})
    layout = traced_layout(kept, holdings, holders) if is_direct or scheme else None
    return layout if is_direct else None, scheme
