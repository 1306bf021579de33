"""Whole tensors, in files or in a dict, as a layout of replicas."""

from collections.abc import Iterable, Mapping

from pydist.core.layouts.kinds.live import Entry, live_layout, usual_dtype
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import entries_named
from pydist.core.models.spec import ModelSpec, catalog_of


def whole_layout(
    model: ModelSpec, tensors: Mapping[str, tuple[tuple[int, ...], str]], ranks: Iterable[int]
) -> Layout:
    """`tensors` has shapes and dtypes by the model's spelling. Those dtypes replace its own."""
    found = {
        catalog_of(model).names[tensor]: tensors[name][1]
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
