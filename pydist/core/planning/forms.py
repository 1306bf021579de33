"""Whether layouts meet in a converted model's stored form or in its live one."""

from collections.abc import Sequence

import numpy as np

from pydist.core.dtypes import NAMES
from pydist.core.errors import PydistError
from pydist.core.layouts.index import dtype_options
from pydist.core.layouts.kinds.live import LiveLayout
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.traced import TracedLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.catalog import Catalog
from pydist.core.models.converted import Converted
from pydist.core.models.listing import Listing
from pydist.core.models.spec import catalog_of, live_form


def is_converted(layout: Layout) -> bool:
    """Whether its local tensors are windows of a converted model's live ones."""
    by_windows = isinstance(layout, LiveLayout | TorchLayout)
    return by_windows and isinstance(layout.model.structure, Converted)


def may_be_a_state_dict(layout: Layout) -> bool:
    """Names that come with no config are taken to be live ones, where they can be."""
    is_bare = type(layout.model.structure) is Listing and layout.model.config_json is None
    return is_bare and not isinstance(layout, TracedLayout)


def is_traced_as(layout: Layout, converted: Layout) -> bool:
    """Whether a loader was traced with the stored form, which the live one must not stand for."""
    return isinstance(layout, TracedLayout) and layout.model.shapes.keys() <= set(
        catalog_of(converted.model).ids
    )


def in_live_form(layout: Layout) -> Layout:
    """The same local tensors, as boxes of the live ones."""
    if not is_converted(layout):
        return layout
    index, model = index_of(layout), live_form(layout.model)
    ids, made_of = index.catalog.ids, index.catalog.live
    wanted = {n: NAMES[int(index.dtypes[ids[made_of[n][0]]])] for n in model.shapes if made_of[n]}
    dtype, dtypes = dtype_options(model, wanted)
    return layout.model_copy(update={"model": model, "dtype": dtype, "dtypes": dtypes})


def live_selection(catalog: Catalog, only: Sequence[str]) -> list[str]:
    """The live tensors that `only` selects. Each must be selected whole."""
    chosen = {catalog.ids[name] for pattern in only for name in catalog.matching(pattern, "only")}
    found = []
    for live, names in catalog.live.items():
        inside = [catalog.ids[name] in chosen for name in names]
        if any(inside) and not all(inside):
            raise PydistError(f"only= selects a part of {live}, and the other side has it whole")
        found += [live] * any(inside)
    return found


def check_same_way_round(src: Layout, dst: Layout) -> None:
    """transformers tells two stored forms apart by their shapes, which fails for a square."""
    for ours, theirs in ((src, dst), (dst, src)):
        unsure = getattr(ours.model.structure, "unsure", ())
        if not unsure or not isinstance(theirs, TracedLayout):
            continue
        catalog = catalog_of(theirs.model)
        numbers = [catalog.ids[name] for name in unsure if name in catalog.ids]
        for group in index_of(theirs).groups:
            pieces = group.pieces()
            pieces = pieces[
                np.isin(pieces.tensor, numbers) & (pieces.shape[:, -2:] > 1).all(axis=1)
            ]
            if len(pieces := pieces[pieces.strides[:, -2] < pieces.strides[:, -1]]):
                raise PydistError(
                    f"{catalog.names[int(pieces.tensor[0])]} is square, and the traced loader "
                    "transposes it where transformers does not, so the two mean different stored "
                    "forms of it; it would arrive the wrong way round"
                )
