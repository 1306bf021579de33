"""Whole tensors, in files or in a dict, as a layout in which nothing is cut.

Their names may be spelled as the model is saved or as it is in memory, and they may be FP8 codes.
`read_as` works out which, and `whole_layout` then gives them a layout that a plan can read from.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.kinds.live import LiveEntry, live_layout
from pydist.core.layouts.kinds.quantized import QuantizedLayout
from pydist.core.layouts.kinds.traced import bounding_boxes
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, entries_named, recognise
from pydist.core.memo import remembered
from pydist.core.models.block_fp8 import CODE_DTYPE, BlockFp8
from pydist.core.models.names import likely_cause
from pydist.core.models.quantized import plain_model, plain_tensors, quantized_model
from pydist.core.models.spec import ModelSpec, catalog_of, scheme_of, stored_form, with_dtypes

Headers: TypeAlias = Mapping[str, tuple[tuple[int, ...], str]]
"""The shape and dtype of each of some tensors, by name."""

_DERIVED_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", ".position_ids")
"""Buffers that older checkpoints hold and that no model reads back."""


def worth_naming(unused: Iterable[str]) -> list[str]:
    """The unused tensors of a checkpoint that a user should hear of: all but derived buffers."""
    return sorted(name for name in unused if not f".{name}".endswith(_DERIVED_BUFFERS))


def _uncut_layout(
    model: ModelSpec, tables: Sequence[Headers], ranks: Mapping[int, tuple[int, tuple[int, ...]]]
) -> Layout:
    """A layout of whole tensors. `ranks` is as for `live_layout`, with no coordinates."""
    logical_names = catalog_of(model).names
    logical_dtypes = {}
    entry_tables = []
    for headers in tables:
        for name, spelling in entries_named(model, headers).items():
            _, dtype = headers[name]
            for tensor in spelling.tensors:
                logical_dtypes[logical_names[tensor]] = dtype
        entries = [
            LiveEntry(name, shape, dtype, cuts=(), is_parameter=True, tied_to=None)
            for name, (shape, dtype) in headers.items()
        ]
        entry_tables.append(entries)
    return live_layout(ranks, entry_tables, with_dtypes(model, logical_dtypes))


def whole_layout(model: ModelSpec, tensors: Headers, ranks: Iterable[int]) -> Layout:
    """A layout in which each rank holds all `tensors` whole.

    They go by the model's spelling, and their dtypes replace the model's own.
    """
    return _uncut_layout(model, [tensors], dict.fromkeys(ranks, (0, ())))


def spread_layout(model: ModelSpec, shares: Sequence[Headers]) -> Layout:
    """Like `whole_layout`, but rank n holds only the tensors of share n."""
    return _uncut_layout(model, shares, {rank: (rank, ()) for rank in range(len(shares))})


class Reading(NamedTuple):
    """One way to take some whole tensors as a model's."""

    model: ModelSpec
    """The model, in the form that the tensors are taken to have."""
    names: dict[str, str]
    """The given name for each of the model's spellings."""
    faults: list[str]
    """What does not fit, with an item for each tensor, so that readings can be compared."""
    widens_scales: bool
    """Whether block scales that are stored as exponents are taken as float32."""


def _read(model: ModelSpec, given: Headers, needed: Collection[str], layout: Layout) -> Reading:
    """Take the given tensors as those of `model`, to fill the `needed` tensors of `layout`."""
    names = recognise(model, given)
    faults = []
    for name, spelling in entries_named(model, names).items():
        shape, _ = given[names[name]]
        if shape != spelling.shape:
            faults.append(f"{names[name]} has shape {shape}, but the model says {spelling.shape}")

    absent = [name for name in absent_tensors(model, names) if name in needed]
    held = index_of(layout).held
    if names:
        # A tensor that no rank holds is not missed, unless nothing at all was recognised.
        ids = catalog_of(layout.model).ids
        absent = [name for name in absent if ids[name] in held]
    if absent:
        fault = f"the source lacks {abbreviate(absent)}"
        unknown = abbreviate(sorted(given.keys() - names.values()), 3)
        if unknown:
            fault += f"; it has {unknown}, which the model lacks, so the names may differ"
        fault += likely_cause(absent, given)
        faults += [fault] * len(absent)
    return Reading(model, names, faults, widens_scales=bool(scheme_of(model)))


def _possible_forms(layout: Layout, given: Headers, scheme: BlockFp8 | None) -> list[ModelSpec]:
    """The forms of the layout's model that the given tensors may have, the stored one first."""
    model = layout.base.model if isinstance(layout, QuantizedLayout) else layout.model
    if scheme:
        model = plain_model(model)
        names = recognise(stored_form(model), given)
        codes = [name for name, given_name in names.items() if given[given_name][1] == CODE_DTYPE]
        if codes:
            plain_tensors(given, model.dtype)  # It refuses codes that have no scales.
            return [quantized_model(model, codes, scheme)]
    return [stored_form(model), model] if catalog_of(model).live else [model]


@remembered
def read_as(
    layout: Layout,
    given: Headers,
    only: Sequence[str] | None,
    *,
    prefer_live: bool,
    scheme: BlockFp8 | None = None,
) -> Reading:
    """Read `given` in the form, stored or live, in which it comes nearest to what `layout` needs.

    `prefer_live` settles a tie. `scheme` is that of any FP8 codes among the given tensors, and by
    default is the layout's.
    """
    model = layout.model
    selected = catalog_of(model).names if only is None else _selected_names(model, only)
    needed = {model.tied.get(name, name) for name in selected}
    if not needed and only is not None:
        raise PydistError("only= is empty, so nothing would be loaded")
    forms = _possible_forms(layout, given, scheme or scheme_of(model))
    if prefer_live:
        forms.reverse()
    readings = [_read(form, given, needed, layout) for form in forms]
    return min(readings, key=lambda reading: len(reading.faults))


def _selected_names(model: ModelSpec, only: Iterable[str]) -> list[str]:
    catalog = catalog_of(model)
    return [name for pattern in only for name in catalog.matching(pattern, "only")]


@remembered
def rows_read(
    layout: Layout, reading: Reading, rank: int, only: Sequence[str] | None
) -> dict[str, range | None]:
    """The given tensors that a rank may read, each with a range of its first dim or None for all.

    The answer may include more than the rank reads, but never less.
    """
    catalog = catalog_of(layout.model)
    pieces = index_of(layout).shard(rank).pieces
    if scheme_of(reading.model) or scheme_of(layout.model):
        return dict.fromkeys(reading.names.values())
    low, high = bounding_boxes(pieces, len(catalog.names))
    selected = {catalog.ids[name] for name in _selected_names(layout.model, only or ())}
    begins, ends = low.tolist(), high.tolist()
    is_live = bool(catalog_of(reading.model).live)
    rows: dict[str, range | None] = {}
    for name, given_name in reading.names.items():
        if name not in catalog.ids or is_live:
            rows[given_name] = None  # It is fused, so its rows are not the logical tensors'.
            continue
        tensor = catalog.ids[name]
        if not any(ends[tensor]) or (only is not None and tensor not in selected):
            continue
        ndim = len(catalog.shapes[catalog.names[tensor]])
        # The corners are padded at the front, so the tensor's first dim is counted from the end.
        rows[given_name] = range(begins[tensor][-ndim], ends[tensor][-ndim]) if ndim else None
    return rows
