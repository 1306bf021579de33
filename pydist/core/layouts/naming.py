"""How the entries of a transformers `state_dict()` are made of logical tensors."""

from collections.abc import Iterable
from functools import lru_cache

from pydist.core.layouts.fusion import Fused, fuse
from pydist.core.models.decoder import Decoder, Logical
from pydist.core.models.spec import Listing, ModelSpec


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
    live = {fused.name: fused for fused, _ in live_entries(model, model._tensors)}
    return {t.name: fuse(model, t.name, [t]) for t in model._tensors if t.name not in live} | live


def entries_named(model: ModelSpec, names: Iterable[str]) -> dict[str, Fused]:
    """Those of `names` that spell a tensor of the model, as it is saved or as it is in memory."""
    known = _spellings(model.structure)
    return {name: known[name] for name in names if name in known}
