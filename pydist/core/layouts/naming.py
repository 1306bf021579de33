"""How the entries of a transformers `state_dict()` are made of logical tensors.

A tensor can be spelled as it is saved, or as transformers keeps it in memory. There, the experts of
a layer are stacked, and their gate and up projections are fused.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.fusion import Fused, LiveTensors, Rule, StageTensors, fuse
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.converted import Converted
from pydist.core.models.decoder import Decoder
from pydist.core.models.listing import Listing
from pydist.core.models.names import plain_names
from pydist.core.models.spec import ModelSpec, catalog_of


def experts_module(tensor: LogicalTensor) -> str:
    """The name of the module that holds an expert's tensor and its siblings."""
    return tensor.name.rpartition(f".{tensor.expert}.")[0]


def live_entries(
    model: ModelSpec, tensors: Iterable[LogicalTensor]
) -> list[tuple[Fused, LogicalTensor]]:
    """The entries as transformers 5 keeps them in memory, each with one of its logical tensors."""
    structure = model.structure
    live_names = dict(structure.family.live_names) if isinstance(structure, Decoder) else {}
    members_by_name: dict[str, list[LogicalTensor]] = {}
    for tensor in tensors:
        name = tensor.name
        if tensor.expert is not None:
            leaf = "down_proj" if tensor.role == "expert_down" else "gate_up_proj"
            name = f"{experts_module(tensor)}.{leaf}"
        for saved, live in live_names.items():
            name = name.replace(saved, live)
        members_by_name.setdefault(name, []).append(tensor)

    entries = []
    for name, members in members_by_name.items():
        is_expert = members[0].expert is not None
        fused = fuse(model, name, members, stack=is_expert, transpose=len(members) > 1)
        entries.append((fused, members[0]))
    return entries


@lru_cache(maxsize=2)
def _fused_by_name(structure: Decoder | Listing) -> dict[str, Fused]:
    """What each name of a model stands for, as it is saved or as it is in memory."""
    model = ModelSpec(structure=structure)
    tensors = catalog_of(model).tensors
    live = {fused.name: fused for fused, _ in live_entries(model, tensors)}
    only_saved = [tensor for tensor in tensors if tensor.name not in live]
    return {tensor.name: fuse(model, tensor.name, [tensor]) for tensor in only_saved} | live


class Spelling(NamedTuple):
    """What a name in a `state_dict()` or a file stands for."""

    shape: tuple[int, ...]
    tensors: Sequence[int]
    """The logical tensors that it is made of."""


def entries_named(model: ModelSpec, names: Iterable[str]) -> dict[str, Spelling]:
    """Those of `names` that spell a tensor of the model, as it is saved or as it is in memory.

    In a converted model a name may mean both, so there only the live names count.
    """
    structure = model.structure
    spellings = {}
    if isinstance(structure, Converted):
        shapes = structure.live.shapes
        for name in names:
            if name in shapes:
                tensors = [tensor for tensor, _ in structure.members[name] if tensor != PADDING]
                spellings[name] = Spelling(shapes[name], tensors)
    else:
        known = _fused_by_name(structure)
        for name in names:
            if name in known:
                spellings[name] = Spelling(known[name].form.shape, known[name].tensors)
    return spellings


def tensors_named(
    model: ModelSpec, entries: Iterable[tuple[str, Rule]]
) -> StageTensors[Rule] | LiveTensors[Rule]:
    """The uncut local tensors for names that `entries_named` knows, each given with its rule."""
    if isinstance(model.structure, Converted):
        return LiveTensors(model, entries)
    known = _fused_by_name(model.structure)
    return StageTensors(model, ((known[name], rule) for name, rule in entries))


def recognise(model: ModelSpec, given: Collection[str]) -> dict[str, str]:
    """Map the model's own spelling of a tensor to the given name for it, where there is one.

    Either side may have wrapper prefixes. The given names may leave out the base model's, as
    GPT-2's on the hub does.
    """
    base_prefix, _, _ = next(iter(model.shapes), "").partition(".")
    with_wrappers = catalog_of(model).unwrapped
    candidates_by_name = {
        name: (name, with_wrappers.get(plain, plain), f"{base_prefix}.{plain}")
        for name, plain in plain_names(given).items()
    }
    known = entries_named(model, chain.from_iterable(candidates_by_name.values()))
    recognised: dict[str, str] = {}
    for name, candidates in candidates_by_name.items():
        spelling = next((candidate for candidate in candidates if candidate in known), None)
        if not spelling:
            continue
        if spelling in recognised:
            raise PydistError(f"{spelling} is there twice, as {recognised[spelling]} and as {name}")
        recognised[spelling] = name
    return recognised


def absent_tensors(model: ModelSpec, names: Iterable[str]) -> list[str]:
    """The model's logical tensors that none of `names` stands for."""
    spellings = entries_named(model, names).values()
    present = {tensor for spelling in spellings for tensor in spelling.tensors}
    return [name for tensor, name in enumerate(catalog_of(model).names) if tensor not in present]
