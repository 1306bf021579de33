"""A layout read off live tensors: each rank's entries, placements and mesh coordinates."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import Field

from pydist.core.errors import PydistError, some
from pydist.core.geometry.pieces import PADDING
from pydist.core.geometry.placement import Cut
from pydist.core.layouts.fusion import placed_groups
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.layout import Layout
from pydist.core.layouts.naming import entries_named, tensors_named
from pydist.core.layouts.records import stored_as
from pydist.core.models.converted import Converted, Source, run_table
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model
from pydist.core.models.wrappers import likely_cause, plain_names
from pydist.core.schema import Key
from pydist.core.values import Count


class Entry(NamedTuple):
    """A tensor as one rank sees it."""

    name: str
    shape: tuple[int, ...]
    """The global shape."""
    dtype: str
    cuts: tuple[Cut, ...]
    is_parameter: bool
    tied_to: str | None
    sources: tuple[Source, ...] | None = None
    """What transformers makes it from. None: it is stored as it is, or nobody knows."""


@stored_as("live", {"tables": Key("tables"), "seats": Key("seats")})
class LiveLayout(Layout):
    tables: tuple[tuple[tuple[str, tuple[Cut, ...]], ...], ...] = Field(repr=False)
    """The distinct lists of names and cuts: one, or one for each pipeline stage."""
    seats: tuple[tuple[Count, tuple[Count, ...]], ...] = Field(repr=False)
    """For each rank, its table and its coordinates."""

    @property
    def _size(self) -> int:
        return len(self.seats)

    def _validate(self) -> None:
        known = entries_named(self.model, {name for table in self.tables for name, _ in table})
        cuts = [{cut for _, cuts in table for cut in cuts} for table in self.tables]
        for name, its_cuts in (entry for table in self.tables for entry in table):
            if name not in known or any(c.dim >= len(known[name].shape) for c in its_cuts):
                raise PydistError(f"the model has no tensor {name} with the dims that are cut")
        for table, at in self.seats:
            if table >= len(cuts) or any(
                cut.axis >= len(at) or at[cut.axis] >= cut.parts for cut in cuts[table]
            ):
                raise PydistError(f"the coordinates {at} do not fit table {table}")

    def _make_groups(self) -> Iterable[RankGroup]:
        members_at: list[dict[tuple[int, ...], list[int]]] = [{} for _ in self.tables]
        for position, (table, coordinates) in enumerate(self.seats):
            members_at[table].setdefault(coordinates, []).append(position)
        for entries, its_members in zip(self.tables, members_at, strict=True):
            yield from placed_groups(tensors_named(self.model, entries), its_members)


def agreed(tables: Iterable[Sequence[Entry]]) -> dict[str, Entry]:
    """Every entry of any rank. A tie counts if any rank sees it: an empty shard shows none."""
    entries: dict[str, Entry] = {}
    for entry in (entry for table in tables for entry in table):
        seen = entries.setdefault(entry.name, entry)
        if (seen.shape, seen.dtype) != (entry.shape, entry.dtype):
            raise PydistError(
                f"{entry.name} is {seen.dtype}{list(seen.shape)} on one rank and "
                f"{entry.dtype}{list(entry.shape)} on another; a plain tensor counts as replicated"
            )
        entries[entry.name] = seen._replace(tied_to=seen.tied_to or entry.tied_to)
    return entries


def live_layout(
    ranks: Mapping[int, tuple[int, tuple[int, ...]]],
    tables: Sequence[Sequence[Entry]],
    model: ModelSpec,
) -> Layout:
    """The layout of `ranks`, each given as its position in `tables` and its coordinates."""
    entries, wrapped = agreed(tables), catalog_of(model).unwrapped
    plain = {name: wrapped.get(new, new) for name, new in plain_names(entries).items()}
    known = entries_named(model, [*entries, *plain.values()])
    names = {name: name if name in known else plain[name] for name in entries}
    if strays := [
        n for n, entry in entries.items() if entry.is_parameter and names[n] not in known
    ]:
        raise PydistError(
            f"the model has no place for the parameters {some(strays)}; "
            f"leave out model= to take the tensors as they are{likely_cause(strays, model.shapes)}"
        )
    names = {name: ours for name, ours in names.items() if ours in known}
    if not names:
        raise PydistError("none of the tensors belongs to the model")
    wanted: dict[str, str] = {}
    for name, ours in names.items():
        if entries[name].shape != known[ours].shape:
            raise PydistError(
                f"{name} has shape {entries[name].shape}, but the model says {known[ours].shape}"
            )
        wanted |= {catalog_of(model).names[t]: entries[name].dtype for t in known[ours].tensors}
    dtype, dtypes = dtype_options(model, wanted)
    return LiveLayout(
        model=model,
        ranks=tuple(ranks),
        dtype=dtype,
        dtypes=dtypes,
        tables=tuple(tuple((names[e.name], e.cuts) for e in t if e.name in names) for t in tables),
        seats=tuple(ranks.values()),
    )


def _sources(entry: Entry) -> Sequence[Source]:
    whole = (Source.whole(entry.name, entry.shape),)
    return whole if entry.sources is None else entry.sources


def stored_model_of(entries: Mapping[str, Entry]) -> ModelSpec:
    """The tensors that the entries come from. Those behind tied entries are tied too."""
    tensors, tied = dict[str, tuple[tuple[int, ...], str]](), dict[str, str]()
    for entry in entries.values():
        sources = _sources(entry)
        tensors |= {source.name: (source.shape, entry.dtype) for source in sources if source.name}
        theirs = _sources(entries[entry.tied_to]) if entry.tied_to else ()
        if [source[1:] for source in sources] == [source[1:] for source in theirs]:
            pairs = ((a.name, b.name) for a, b in zip(sources, theirs, strict=True))
            tied |= {
                alias: target for alias, target in pairs if alias and target and alias != target
            }
    return listed_model(tensors, tied)


def with_live_form(
    model: ModelSpec,
    entries: Mapping[str, Entry],
    unsure: Collection[str] = (),
    *,
    always: bool = False,
    split_dims: Mapping[str, int] | None = None,
    layers: Mapping[str, int] | None = None,
) -> ModelSpec:
    """`model`, knowing how the entries are made of its tensors. Those that are not are left out.

    Where all are stored as they are, that is `model` itself, unless `always` is set.
    """
    if not (always or unsure) and all(entry.sources is None for entry in entries.values()):
        return model
    ids = dict[str | None, int]([(None, PADDING), *catalog_of(model).ids.items()])
    made = {
        name: entry
        for name, entry in entries.items()
        if entry.sources != () and all(source.name in ids for source in _sources(entry))
    }
    live = Listing(
        shapes={name: entry.shape for name, entry in made.items()},
        tied={n: e.tied_to for n, e in made.items() if e.tied_to and e.tied_to in made},
        split_dims=split_dims or {},
        layer_of=layers or {},
    )
    members = [
        [(ids[source.name], source.run) for source in _sources(entry) if 0 not in entry.shape]
        for entry in made.values()
    ]
    structure = Converted(
        shapes=model.shapes,
        tied=model.tied,
        live=live,
        runs=run_table(members),
        unsure=tuple(sorted(unsure)),
    )
    return model.model_copy(update={"structure": structure})
