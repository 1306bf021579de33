"""The model that live tensors make up, under the names and in the form that it is saved in."""

from collections.abc import Collection, Mapping, Sequence

from pydist.core.geometry.pieces import PADDING
from pydist.core.layouts.kinds.live import Entry
from pydist.core.models.converted import Converted, Source, run_table
from pydist.core.models.listing import Listing
from pydist.core.models.spec import ModelSpec, catalog_of, listed_model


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
