"""Whole tensors, in files or in a dict, as a layout of replicas."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pydist.core.errors import PydistError, some
from pydist.core.layouts.kinds.live import Entry, live_layout
from pydist.core.layouts.kinds.quantized import QuantizedLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, entries_named, recognise
from pydist.core.models.block_fp8 import CODE, BlockFp8
from pydist.core.models.quantized import plain_model, plain_tensors, quantized_model
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of, stored_form, with_dtypes
from pydist.core.models.wrappers import likely_cause

Headers: TypeAlias = Mapping[str, tuple[tuple[int, ...], str]]
"""Shapes and dtypes, by name."""

_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", ".position_ids")
"""Buffers that older checkpoints hold and that no model reads back."""


def worth_naming(unused: Iterable[str]) -> list[str]:
    return sorted(name for name in unused if not f".{name}".endswith(_DERIVED))


def _of_whole(
    model: ModelSpec, tables: Sequence[Headers], ranks: Mapping[int, tuple[int, tuple[int, ...]]]
) -> Layout:
    found = {
        catalog_of(model).names[tensor]: tensors[name][1]
        for tensors in tables
        for name, spelling in entries_named(model, tensors).items()
        for tensor in spelling.tensors
    }
    entries = [[Entry(name, *x, (), True, None) for name, x in its.items()] for its in tables]
    return live_layout(ranks, entries, with_dtypes(model, found))


def whole_layout(model: ModelSpec, tensors: Headers, ranks: Iterable[int]) -> Layout:
    """`tensors` are by the model's spelling. Their dtypes replace its own."""
    return _of_whole(model, [tensors], dict.fromkeys(ranks, (0, ())))


def spread_layout(model: ModelSpec, shares: Sequence[Headers]) -> Layout:
    """The same, with each rank holding only its share of the tensors."""
    return _of_whole(model, shares, {rank: (rank, ()) for rank in range(len(shares))})


class Reading(NamedTuple):
    """One way to take some whole tensors as a model's."""

    model: ModelSpec
    names: dict[str, str]
    """The given name for each of the model's spellings."""
    faults: list[str]
    widens_scales: bool
    """Whether block scales that are stored as exponents are taken as float32."""


def _read(model: ModelSpec, given: Headers, needed: Collection[str], layout: Layout) -> Reading:
    names = recognise(model, given)
    faults = [
        f"{names[name]} has shape {given[names[name]][0]}, but the model says {spelling.shape}"
        for name, spelling in entries_named(model, names).items()
        if spelling.shape != given[names[name]][0]
    ]
    absent = [name for name in absent_tensors(model, names) if name in needed]
    held, ids = index_of(layout).held, catalog_of(layout.model).ids
    if absent := [name for name in absent if not names or ids[name] in held]:
        unknown = some(sorted(given.keys() - names.values()), 3)
        instead = f"; it has {unknown}, which the model lacks, so the names may differ"
        hint = likely_cause(absent, given)
        faults += [f"the source lacks {some(absent)}{instead * bool(unknown)}{hint}"] * len(absent)
    return Reading(model, names, faults, bool(scheme_of(model)))


def _forms(layout: Layout, given: Headers, scheme: BlockFp8 | None) -> list[ModelSpec]:
    model = layout.base.model if isinstance(layout, QuantizedLayout) else layout.model
    if scheme:
        model = plain_model(model)
        names = recognise(stored_form(model), given)
        if codes := [name for name, key in names.items() if given[key][1] == CODE]:
            plain_tensors(given, model.dtype)
            return [quantized_model(model, codes, scheme)]
    return [stored_form(model), model] if catalog_of(model).live else [model]


def read_as(
    layout: Layout,
    given: Headers,
    only: Iterable[str] | None,
    *,
    prefer_live: bool,
    scheme: BlockFp8 | None = None,
) -> Reading:
    """The form, stored or live, in which `given` comes nearest to what `layout` needs.

    `scheme` is that of any codes among them. By default it is the layout's.
    """
    model, catalog = layout.model, catalog_of(layout.model)
    chosen = (
        catalog.names if only is None else [n for p in only for n in catalog.matching(p, "only")]
    )
    needed = {model.tied.get(name, name) for name in chosen}
    if not needed and only is not None:
        raise PydistError("only= is empty, so nothing would be loaded")
    forms = _forms(layout, given, scheme or scheme_of(model))
    readings = [_read(form, given, needed, layout) for form in forms[:: -1 if prefer_live else 1]]
    return min(readings, key=lambda reading: len(reading.faults))


def rows_read(
    reading: Reading, layout: Layout, rank: int, only: Iterable[str] | None
) -> dict[str, range | None]:
    """By given name, at least what a rank reads: a range along the first dim, or None for all."""
    catalog, pieces = catalog_of(layout.model), index_of(layout).shard(rank).pieces
    if scheme_of(reading.model) or scheme_of(layout.model):
        return dict.fromkeys(reading.names.values())
    low, high = (np.full((len(catalog.names) + 1, pieces.ndim), x) for x in (1 << 62, 0))
    np.minimum.at(low, pieces.tensor, pieces.start)
    np.maximum.at(high, pieces.tensor, pieces.start + pieces.shape)
    chosen = {catalog.ids[name] for x in only or () for name in catalog.matching(x, "only")}
    found: dict[str, range | None] = {}
    for name, given in reading.names.items():
        if name not in catalog.ids or catalog_of(reading.model).live:
            found[given] = None
        elif high[number := catalog.ids[name]].any() and (only is None or number in chosen):
            dim = -len(catalog.shapes[catalog.names[number]])
            found[given] = range(low[number, dim], high[number, dim]) if dim else None
    return found
