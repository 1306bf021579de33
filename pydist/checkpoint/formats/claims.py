"""Compares the model that a config describes with the tensors that are saved beside it."""

from pydist.core.errors import some
from pydist.core.layouts.naming import entries_named, recognise
from pydist.core.models.spec import ModelSpec, catalog_of, live_form, stored_form


def _differences(claimed: ModelSpec, saved: ModelSpec) -> dict[str, list[str]]:
    catalog, names = catalog_of(claimed), recognise(claimed, saved.shapes)
    holders: dict[int, list[str]] = {}
    sizes = []
    for name, spelling in entries_named(claimed, names).items():
        for tensor in set(spelling.tensors):
            holders.setdefault(tensor, []).append(names[name])
        if spelling.shape != (shape := saved.shapes[names[name]]):
            sizes.append(f"{names[name]} the shape {spelling.shape}, not {shape}")
    return {
        "gives {}": sizes,
        "calls for {}": [
            name for number, name in enumerate(catalog.names) if number not in holders
        ],
        "has no place for {}": sorted(saved.shapes.keys() - names.values()),
        "ties {}, which are apart": [" to ".join(each) for each in holders.values() if each[1:]],
    }


def contradictions(claimed: ModelSpec, saved: ModelSpec) -> str:
    """Empty if there is none. Either may be in the stored form or the live one."""
    pairs = [(stored_form(claimed), stored_form(saved)), (live_form(claimed), live_form(saved))]
    nearest = min((_differences(*pair) for pair in pairs), key=lambda d: sum(map(len, d.values())))
    return "; ".join(f"it {text.format(some(items))}" for text, items in nearest.items() if items)
