"""How the entries of a transformers `state_dict()` are made of logical tensors."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.fusion import Fused, LiveTensors, Rule, StageTensors, fuse
from pydist.core.models.catalog import Logical
from pydist.core.models.converted import Converted
from pydist.core.models.decoder import Decoder
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.core.models.wrappers import plain_names


def experts_module(tensor: Logical) -> str:
    """The name of the module that holds an expert's tensor and its siblings."""
    return tensor.name.rpartition(f".{tensor.expert}.")[0]


def live_entries(model: ModelSpec, tensors: Iterable[Logical]) -> list[tuple[Fused, Logical]]:
    """The entries as transformers 5 keeps them in memory, each with one of its members."""
    structure = model.structure
    spellings = dict(structure.family.live_names) if isinstance(structure, Decoder) else {}
    members: dict[str, list[Logical]] = {}
    for tensor in tensors:
        name = tensor.name
        if tensor.expert is not None:
            leaf = "down_proj" if tensor.role == "expert_down" else "gate_up_proj"
            name = f"{experts_module(tensor)}.{leaf}"
        for saved, live in spellings.items():
            name = name.replace(saved, live)
        members.setdefault(name, []).append(tensor)
    return [
        (
            fuse(model, name, group, stack=group[0].expert is not None, transpose=len(group) > 1),
            group[0],
        )
        for name, group in members.items()
    ]


@lru_cache(maxsize=2)
def _spellings(structure: Decoder | Listing) -> dict[str, Fused]:
    model = ModelSpec(structure=structure)
    live = {fused.name: fused for fused, _ in live_entries(model, catalog_of(model).tensors)}
    return {
        t.name: fuse(model, t.name, [t]) for t in catalog_of(model).tensors if t.name not in live
    } | live


class Spelling(NamedTuple):
    """What a name in a `state_dict()` or a file stands for."""

    shape: tuple[int, ...]
    tensors: Sequence[int]


def entries_named(model: ModelSpec, names: Iterable[str]) -> dict[str, Spelling]:
    """Those of `names` that spell a tensor of the model, as it is saved or as it is in memory.

    In a converted model a name may mean both, so there only the live names count.
    """
    if isinstance(structure := model.structure, Converted):
        shapes, members = structure.live.shapes, structure.members
        return {
            name: Spelling(shapes[name], [t for t, _ in members[name] if t != PADDING])
            for name in names
            if name in shapes
        }
    known = _spellings(structure)
    return {n: Spelling(known[n].form.shape, known[n].tensors) for n in names if n in known}


def tensors_named(
    model: ModelSpec, entries: Iterable[tuple[str, Rule]]
) -> StageTensors[Rule] | LiveTensors[Rule]:
    """Entries that `entries_named` knows, each with its rule for cutting."""
    if isinstance(model.structure, Converted):
        return LiveTensors(model, entries)
    known = _spellings(model.structure)
    return StageTensors(model, ((known[name], rule) for name, rule in entries))


def recognise(model: ModelSpec, given: Collection[str]) -> dict[str, str]:
    """The given names that spell a tensor of the model, by the model's own spelling.

    Either side may have wrapper prefixes. The given names may leave out the base model's, as
    GPT-2's on the hub does.
    """
    base, wrapped = next(iter(model.shapes), "").partition(".")[0], catalog_of(model).unwrapped
    spellings = {
        name: (name, wrapped.get(plain, plain), f"{base}.{plain}")
        for name, plain in plain_names(given).items()
    }
    known = entries_named(model, (name for each in spellings.values() for name in each))
    found: dict[str, str] = {}
    for name, each in spellings.items():
        ours = next((spelling for spelling in each if spelling in known), None)
        if ours and found.setdefault(ours, name) != name:
            raise PydistError(f"{ours} is there twice, as {found[ours]} and as {name}")
    return found


def absent_tensors(model: ModelSpec, names: Iterable[str]) -> list[str]:
    held = {tensor for each in entries_named(model, names).values() for tensor in each.tensors}
    return [name for index, name in enumerate(catalog_of(model).names) if index not in held]
