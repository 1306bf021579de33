"""How the entries of a transformers `state_dict()` are made of logical tensors.

A tensor can be spelled as it is saved, or as transformers keeps it in memory. There, the experts of
a layer are stacked, and their gate and up projections are fused.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.fusion import Fused, LiveTensors, Rule, StageTensors, fuse
from pydist.core.memo import remembered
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


@remembered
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


@remembered
def _spellings(structure: Decoder | Listing) -> dict[str, Spelling]:
    """All the names that `entries_named` knows."""
    if isinstance(structure, Converted):
        return {
            name: Spelling(
                shape, [tensor for tensor, _ in structure.members[name] if tensor != PADDING]
            )
            for name, shape in structure.live.shapes.items()
        }
    model = ModelSpec(structure=structure)
    catalog = catalog_of(model)
    spellings = {
        tensor.name: Spelling(tensor.shape, (catalog.ids[tensor.name],))
        for tensor in catalog.tensors
    }
    if isinstance(structure, Decoder):  # Only a family's table says what is fused in memory.
        for fused, _ in live_entries(model, catalog.tensors):
            spellings[fused.name] = Spelling(fused.form.shape, fused.tensors)
    return spellings


def entries_named(model: ModelSpec, names: Iterable[str]) -> dict[str, Spelling]:
    """Those of `names` that spell a tensor of the model, as it is saved or as it is in memory.

    In a converted model a name may mean both, so there only the live names count.
    """
    known = _spellings(model.structure)
    return {name: known[name] for name in names if name in known}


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
    known = _spellings(model.structure)
    recognised: dict[str, str] = {}
    for name, plain in plain_names(given).items():
        spelling = name
        if spelling not in known:
            spelling = with_wrappers.get(plain, plain)
        if spelling not in known:
            spelling = f"{base_prefix}.{plain}"
        if spelling not in known:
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
