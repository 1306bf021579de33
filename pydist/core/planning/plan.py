"""Plans: what each rank keeps, sends and receives to turn one layout into another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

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
from pydist.core.planning.planner import Nodes, Planner
from pydist.core.planning.summary import PlanSummary
from pydist.core.values import as_int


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


@dataclass(frozen=True, eq=False)
class RankPlan:
    """One rank's share of a plan. Bytes are counted in the destination's dtypes."""

    rank: int
    kept_bytes: int
    sent_bytes: int
    received_bytes: int

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 also pickled the rank's transfers.
        vars(self).update({field.name: state[field.name] for field in fields(self)})


class ReshardPlan:
    """What `plan_reshard` returns. Every process can make the same plan with no communication."""

    def __init__(
        self,
        src: Layout,
        dst: Sequence[Layout],
        nodes: Nodes | None,
        only: Sequence[str] | None,
        devices: Nodes | None = None,
    ) -> None:
        self._planner = Planner(src, dst, nodes, only, devices)

    def __repr__(self) -> str:
        return f"<ReshardPlan over {len(self._planner.ranks)} ranks>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ReshardPlan, self._planner.arguments

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 pickled the plan's insides, with each layout first in a tuple.
        src, *dst = (side[0] for side in (state["_src"], *state["_dst"]))
        self._planner = Planner(src, dst, state["_nodes"].tolist(), state["_only"])

    def for_rank(self, rank: int) -> RankPlan:
        """One rank's share, proven to write every element of its destination exactly once.

        Args:
            rank: Any rank. One that is in neither layout has nothing to do.

        Raises:
            PydistError: A layout has a gap, or the destination's pieces overlap.

        Example:
            >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
            >>> pydist.plan_reshard(layout, layout.with_ranks([1])).for_rank(0)
            RankPlan(rank=0, kept_bytes=0, sent_bytes=16, received_bytes=0)
        """
        work = self._planner.work(as_int(rank, "rank", least=0))
        return RankPlan(work.rank, *work.traffic_bytes)

    def summary(self, *, link_gbps: float | None = None) -> PlanSummary:
        """Memory and traffic over all ranks. `print` it for a report.

        Args:
            link_gbps: The gigabits a second that each GPU can send to other nodes, and receive.
                The summary then predicts the time that the busiest of those links needs.

        Raises:
            PydistError: The source has a gap, or `link_gbps` is bad.

        Example:
            >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
            >>> pydist.plan_reshard(layout, layout.with_ranks([1])).summary().busiest_link
            Link(src=0, dst=1, nbytes=16)
        """
        return self._planner.summary(link_gbps)


def planner_of(plan: ReshardPlan) -> Planner:
    return plan._planner


def plan_reshard(
    src: Layout,
    dst: Layout | Sequence[Layout],
    *,
    nodes: Nodes | None = None,
    only: str | Iterable[str] | None = None,
    devices: Nodes | None = None,
) -> ReshardPlan:
    """Plan the move from one layout to another. It needs no process group and no tensor.

    Args:
        src: Where the weights are.
        dst: Where they should be: a layout, or several on disjoint ranks.
        nodes: Each rank's node. Near replicas are preferred, and a byte enters a node once and
            is passed on by those who receive it. None: all on one.
        only: Shell-style patterns of the tensors to move. None: all, and both sides must have them.
        devices: Each rank's GPU within its node, so that a replica on the same one comes first.

    Raises:
        PydistError: The models differ in a name or a shape, or a dtype cannot be cast.

    Example:
        >>> model = pydist.ModelSpec.from_shapes({"w": (4, 4)}, split_dims={"w": 1})
        >>> rows = pydist.TorchLayout(model=model, dp=2, fsdp=True)
        >>> pydist.plan_reshard(rows, pydist.TorchLayout(model=model, tp=2)).summary().moved_bytes
        32
    """
    patterns = None if only is None else (only,) if isinstance(only, str) else tuple(only)
    targets = dst if isinstance(dst, Sequence) else [dst]

    def as_stored() -> ReshardPlan:
        plan = ReshardPlan(src, targets, nodes, patterns, devices)
        for target in targets:
            check_same_way_round(src, target)
        return plan

    def as_live() -> ReshardPlan:
        names = patterns and live_selection(catalog_of(converted[-1].model), patterns)
        return ReshardPlan(in_live_form(src), [*map(in_live_form, targets)], nodes, names, devices)

    layouts = [layout for layout in (src, *targets) if isinstance(layout, Layout)]
    converted = list(filter(is_converted, layouts))
    if not converted or len(layouts) <= len(targets):
        return as_stored()
    if any(is_traced_as(layout, converted[0]) for layout in layouts):
        return as_stored()
    is_live = any(map(may_be_a_state_dict, layouts))
    first, second = (as_live, as_stored) if is_live else (as_stored, as_live)
    try:
        return first()
    except PydistError as error:
        try:
            return second()
        except PydistError as other:
            raise (other if is_live else error) from None
