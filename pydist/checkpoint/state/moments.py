"""An optimizer's moments, in the cuts of their parameters."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pydantic import ValidationError
from torch import Tensor

from pydist.checkpoint.state.entries.optimizers import Slot
from pydist.checkpoint.state.modules import Placed
from pydist.copy.memory import identity
from pydist.core.dtypes import NAMES, dtype_name
from pydist.core.errors import PydistError, explain
from pydist.core.geometry.runs import run_of
from pydist.core.layouts.kinds.recut import Cutting, recut
from pydist.core.layouts.kinds.traced import Held, Holding
from pydist.core.layouts.layout import Layout, index_of
from pydist.weights.binding.expected import local_tensor


class Located(NamedTuple):
    slot: Slot
    placed: Placed
    local: int

    @property
    def name(self) -> str:
        return self.placed.shard.locals[self.local].name

    @property
    def logical(self) -> list[str]:
        return self.placed.logical[self.local]


def locate_slots(name: str, slots: Iterable[Slot], modules: Iterable[Placed]) -> Iterator[Located]:
    known = {key: (x, at) for x in reversed([*modules]) for key, at in x.numbers.items()}
    for slot in slots:
        if (found := known.get(identity(local_tensor(slot.parameter)))) is None:
            raise PydistError(
                f"{name} steps a parameter of shape {tuple(slot.parameter.shape)} that is in no "
                "module of the state; add its module or the parameter itself. FSDP1's flat "
                "parameters cannot be saved"
            )
        yield Located(slot, *found)


Moment: TypeAlias = Sequence[tuple[Located, Tensor]]
"""One kind of an optimizer's state, for those of one module's parameters that have it."""


def dtypes_of(moment: Moment) -> dict[str, str]:
    return {name: dtype_name(x.dtype) for at, x in moment for name in at.logical}


def firsts_of(moment: Moment) -> dict[str, int]:
    """Where each tensor begins in its flat parameter. Empty unless replicas divide the moment."""
    slots = ((located.name, located.slot) for located, _ in moment)
    return {name: slot.first for name, slot in slots if slot.first is not None}


def order_digest(slots: Iterable[Located]) -> str:
    """Equal for optimizers that have the same parameters in the same groups and order."""
    groups: dict[int, list[object]] = {}
    for located in slots:
        groups.setdefault(id(located.slot.group), []).append((located.placed.name, located.logical))
    return hashlib.sha256(repr([*groups.values()]).encode()).hexdigest()[:16]


def retyped(layout: Layout, dtypes: Mapping[str, str]) -> Layout:
    index = index_of(layout)
    others = {
        x: its for x, its in dtypes.items() if NAMES[index.dtypes[index.catalog.ids[x]]] != its
    }
    try:
        return (
            layout.model_copy(update={"dtypes": {**(layout.dtypes or {}), **others}})
            if others
            else layout
        )
    except ValidationError as error:
        raise PydistError(
            f"an optimizer's state is unlike its parameter: {explain(error)}"
        ) from None


def ranges_of(placed: Placed, moment: Moment) -> Holding:
    """What this rank has of a moment that replicas divide among them."""
    cuttings = []
    for at, tensor in moment:
        own = local_tensor(tensor)
        runs = [run_of(at.slot.first or 0, 0, [(own.numel(), 1, 1)])] * bool(own.numel())
        cuttings.append(
            Cutting(Held(at.name, tuple(own.shape), dtype_name(own.dtype), ()), at.local, runs)
        )
    return recut(placed.layout, placed.rank, cuttings)
