"""A layout read off live tensors, and the model that those tensors make up.

Each rank describes the entries of its `state_dict()`. Ranks with the same description share one
*table*, and differ only in their coordinates on the mesh. `live_layout` makes a layout of the
tables. If no model is given, `stored_model_of` makes one, under the names and in the form in which
it is saved, and `with_live_form` records how the live tensors are made from it.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field

from pydist.core.errors import PydistError, abbreviate
from pydist.core.geometry.flat_cuts import FlatCut
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.windows import ShardPlacement
from pydist.core.layouts.flat import flat_groups
from pydist.core.layouts.fusion import placed_groups
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import Spelling, entries_named, tensors_named
from pydist.core.layouts.records import stored_as
from pydist.core.models.converted import Converted, StoredPart, copy_table
from pydist.core.models.listing import Listing
from pydist.core.models.names import likely_cause, plain_names
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model
from pydist.core.schema import Key
from pydist.core.values import Count


class LiveEntry(NamedTuple):
    """An entry of a `state_dict()`, as one rank sees it."""

    name: str
    shape: tuple[int, ...]
    """The global shape."""
    dtype: str
    cuts: tuple[ShardPlacement, ...]
    """Its placements. A plain tensor has none."""
    is_parameter: bool
    tied_to: str | None
    """The entry whose storage it shares."""
    sources: tuple[StoredPart, ...] | None = None
    """What transformers makes it from. None: it is stored as it is, or nobody knows."""
    flat_cut: FlatCut | None = None
    """How it is cut, if ranks hold flat shards of it. It then has no placements."""


@stored_as(
    "live",
    {
        "tables": Key("tables"),
        "seats": Key("seats"),
        "flat_tables": Key("flat_tables", unless=()),
    },
)
class LiveLayout(Layout):
    """The layout of a running model, from its tensors' placements."""

    tables: tuple[tuple[tuple[str, tuple[ShardPlacement, ...]], ...], ...] = Field(repr=False)
    """The distinct lists of names and cuts: one, or one for each pipeline stage."""
    seats: tuple[tuple[Count, tuple[Count, ...]], ...] = Field(repr=False)
    """For each rank, the number of its table, and its coordinates on the mesh."""
    flat_tables: tuple[tuple[tuple[str, FlatCut], ...], ...] = Field((), repr=False)
    """For each table, the further names of which ranks hold flat shards. Empty if none has any."""

    @property
    def _size(self) -> int:
        return len(self.seats)

    def _validate(self) -> None:
        if self.flat_tables and len(self.flat_tables) != len(self.tables):
            raise PydistError("there must be as many flat tables as tables, or none")
        names = {name for table in (*self.tables, *self.flat_tables) for name, _ in table}
        known = entries_named(self.model, names)
        cuts_by_table: list[set[ShardPlacement | FlatCut]] = []
        for table in self.tables:
            for name, cuts in table:
                if name not in known or any(cut.dim >= len(known[name].shape) for cut in cuts):
                    raise PydistError(f"the model has no tensor {name} with the dims that are cut")
            cuts_by_table.append({cut for _, cuts in table for cut in cuts})
        for table_cuts, flat_table in zip(cuts_by_table, self.flat_tables, strict=False):
            for name, flat_cut in flat_table:
                if name not in known or not _is_within(known[name].shape, flat_cut):
                    raise PydistError(f"the model has no tensor {name} that fits its flat buffer")
                table_cuts.add(flat_cut._replace(shard_numel=0, start=0))
        for number, coordinates in self.seats:
            if number >= len(self.tables) or not _is_on_mesh(coordinates, cuts_by_table[number]):
                raise PydistError(f"the coordinates {coordinates} do not fit table {number}")

    def _make_groups(self) -> Iterable[RankGroup]:
        meshes: list[dict[tuple[int, ...], list[int]]] = [{} for _ in self.tables]
        for position, (number, coordinates) in enumerate(self.seats):
            meshes[number].setdefault(coordinates, []).append(position)
        for table, members_at in zip(self.tables, meshes, strict=True):
            yield from placed_groups(tensors_named(self.model, table), members_at)
        for flat_table, members_at in zip(self.flat_tables, meshes, strict=False):
            if flat_table:
                yield from flat_groups(self.model, flat_table, members_at)


def _is_within(shape: Sequence[int], cut: FlatCut) -> bool:
    """Whether a tensor ends within the flat buffer that it lies in, which has a size in 64 bits."""
    return cut.start + math.prod(shape) <= cut.parts * cut.shard_numel < 1 << 62


def _is_on_mesh(coordinates: Sequence[int], cuts: Iterable[ShardPlacement | FlatCut]) -> bool:
    """Whether the coordinates pick one of the parts of every cut."""
    return all(cut.axis < len(coordinates) and coordinates[cut.axis] < cut.parts for cut in cuts)


def merge_entries(tables: Iterable[Sequence[LiveEntry]]) -> dict[str, LiveEntry]:
    """Every entry of any rank, by name. The ranks must agree on shapes and dtypes.

    A tie counts if any rank sees it, since an empty shard shows none.
    """
    entries: dict[str, LiveEntry] = {}
    for table in tables:
        for entry in table:
            seen = entries.setdefault(entry.name, entry)
            if (seen.shape, seen.dtype) != (entry.shape, entry.dtype):
                raise PydistError(
                    f"{entry.name} is {seen.dtype}{list(seen.shape)} on one rank and "
                    f"{entry.dtype}{list(entry.shape)} on another; "
                    "a plain tensor counts as replicated"
                )
            entries[entry.name] = seen._replace(tied_to=seen.tied_to or entry.tied_to)
    return entries


def live_layout(
    ranks: Mapping[int, tuple[int, tuple[int, ...]]],
    tables: Sequence[Sequence[LiveEntry]],
    model: ModelSpec,
) -> Layout:
    """The layout of `ranks`, each given as its position in `tables` and its coordinates.

    Buffers that the model does not know are left out. Logical tensors take the entries' dtypes.
    """
    entries = merge_entries(tables)
    model_names, known = _model_names(model, entries)

    logical_names = catalog_of(model).names
    wanted_dtypes: dict[str, str] = {}
    for name, model_name in model_names.items():
        entry = entries[name]
        spelling = known[model_name]
        if entry.shape != spelling.shape:
            raise PydistError(
                f"{name} has shape {entry.shape}, but the model says {spelling.shape}"
            )
        for tensor in spelling.tensors:
            wanted_dtypes[logical_names[tensor]] = entry.dtype
    dtype, dtypes = dtype_options(model, wanted_dtypes)

    layout_tables = []
    flat_tables = []
    for table in tables:
        kept = [(model_names[entry.name], entry) for entry in table if entry.name in model_names]
        layout_tables.append(tuple((name, each.cuts) for name, each in kept if not each.flat_cut))
        flat_tables.append(tuple((name, each.flat_cut) for name, each in kept if each.flat_cut))
    return LiveLayout(
        model=model,
        ranks=tuple(ranks),
        dtype=dtype,
        dtypes=dtypes,
        tables=tuple(layout_tables),
        seats=tuple(ranks.values()),
        flat_tables=tuple(flat_tables) if any(flat_tables) else (),
    )


def _model_names(
    model: ModelSpec, entries: Mapping[str, LiveEntry]
) -> tuple[dict[str, str], dict[str, Spelling]]:
    """The model's name for each entry that it knows, and what those names stand for.

    The two may differ in the prefixes of wrappers. The model must know every parameter.
    """
    with_wrappers = catalog_of(model).unwrapped
    respelled = {
        name: with_wrappers.get(plain, plain) for name, plain in plain_names(entries).items()
    }
    known = entries_named(model, [*entries, *respelled.values()])
    model_names = {}
    strays = []
    for name, entry in entries.items():
        model_name = name if name in known else respelled[name]
        if model_name in known:
            model_names[name] = model_name
        elif entry.is_parameter:
            strays.append(name)
    if strays:
        raise PydistError(
            f"the model has no place for the parameters {abbreviate(strays)}; "
            f"leave out model= to take the tensors as they are{likely_cause(strays, model.shapes)}"
        )
    if not model_names:
        raise PydistError("none of the tensors belongs to the model")
    return model_names, known


def _sources(entry: LiveEntry) -> Sequence[StoredPart]:
    """The stored tensors that an entry is made from, which by default is the one of its name."""
    if entry.sources is None:
        return (StoredPart.whole(entry.name, entry.shape),)
    return entry.sources


def _ties_between(entry: LiveEntry, target: LiveEntry) -> dict[str, str]:
    """The stored tensors that are tied because two entries are, if both are made in one way."""
    sources = _sources(entry)
    target_sources = _sources(target)
    recipe = [(source.shape, source.run) for source in sources]
    if recipe != [(source.shape, source.run) for source in target_sources]:
        return {}
    return {
        source.name: target_source.name
        for source, target_source in zip(sources, target_sources, strict=True)
        if source.name and target_source.name and source.name != target_source.name
    }


def stored_model_of(entries: Mapping[str, LiveEntry]) -> ModelSpec:
    """The model of the stored tensors that the entries come from."""
    tensors: dict[str, tuple[tuple[int, ...], str]] = {}
    tied: dict[str, str] = {}
    for entry in entries.values():
        for source in _sources(entry):
            if source.name:  # Padding has none.
                tensors[source.name] = source.shape, entry.dtype
        if entry.tied_to:
            tied |= _ties_between(entry, entries[entry.tied_to])
    return listed_model(tensors, tied)


def with_live_form(
    model: ModelSpec,
    entries: Mapping[str, LiveEntry],
    unsure: Collection[str] = (),
    *,
    always: bool = False,
    split_dims: Mapping[str, int] | None = None,
    layers: Mapping[str, int] | None = None,
) -> ModelSpec:
    """`model` as a converted one, which knows how the entries are made of its tensors.

    Entries that are not made of its tensors are left out. If all are stored as they are, the result
    is `model` itself, unless `always` is set. `unsure` names the square tensors whose stored form
    transformers cannot tell. `split_dims` and `layers` are by live name.
    """
    if not (always or unsure) and all(entry.sources is None for entry in entries.values()):
        return model
    ids = dict[str | None, int]([(None, PADDING), *catalog_of(model).ids.items()])
    made = {
        name: entry
        for name, entry in entries.items()
        if entry.sources != () and all(source.name in ids for source in _sources(entry))
    }
    tied = {}
    members = []
    for name, entry in made.items():
        if entry.tied_to and entry.tied_to in made:
            tied[name] = entry.tied_to
        sources = () if 0 in entry.shape else _sources(entry)
        members.append([(ids[source.name], source.run) for source in sources])
    live = Listing(
        shapes={name: entry.shape for name, entry in made.items()},
        tied=tied,
        split_dims=split_dims or {},
        layer_of=layers or {},
    )
    structure = Converted(
        shapes=model.shapes,
        tied=model.tied,
        live=live,
        runs=copy_table(members),
        unsure=tuple(sorted(unsure)),
    )
    return model.model_copy(update={"structure": structure})
