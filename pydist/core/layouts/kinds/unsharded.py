"""Whole tensors, in files or in a dict, as a layout of replicas."""

from collections.abc import Collection, Iterable, Mapping

from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.live import Entry, live_layout, usual_dtype
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import entries_named
from pydist.core.models.spec import ModelSpec
from pydist.core.models.wrappers import plain_names


def recognise(model: ModelSpec, given: Collection[str]) -> dict[str, str]:
    """The given names that spell a tensor of the model, by the model's own spelling.

    They may keep wrapper prefixes, or leave out the base model's, as GPT-2's on the hub does.
    """
    base = next(iter(model.shapes), "").partition(".")[0]
    spellings = {
        name: (name, plain, f"{base}.{plain}") for name, plain in plain_names(given).items()
    }
    known = entries_named(model, (name for each in spellings.values() for name in each))
    found: dict[str, str] = {}
    for name, each in spellings.items():
        ours = next((spelling for spelling in each if spelling in known), None)
        if ours and found.setdefault(ours, name) != name:
            raise PydistError(f"{ours} is there twice, as {found[ours]} and as {name}")
    return found


def absent_tensors(model: ModelSpec, names: Iterable[str]) -> list[str]:
    held = {tensor for fused in entries_named(model, names).values() for tensor in fused.tensors}
    return [name for index, name in enumerate(model._names) if index not in held]


def whole_layout(
    model: ModelSpec, tensors: Mapping[str, tuple[tuple[int, ...], str]], ranks: Iterable[int]
) -> Layout:
    """`tensors` has shapes and dtypes by the model's spelling. Those dtypes replace its own."""
    found = {
        model._names[tensor]: tensors[name][1]
        for name, fused in entries_named(model, tensors).items()
        for tensor in fused.tensors
    }
    entries = [
        Entry(name, shape, dtype, (), True, None) for name, (shape, dtype) in tensors.items()
    ]
    usual = usual_dtype(entries)
    exceptions = {name: dtype for name, dtype in found.items() if dtype != usual}
    if (usual, exceptions) != (model.dtype, model.dtypes):
        model = model.model_copy(update={"dtype": usual, "dtypes": exceptions})
    return live_layout(dict.fromkeys(ranks, (0, ())), [entries], model)
