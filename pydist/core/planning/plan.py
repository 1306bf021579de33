"""Plans: what each rank keeps, sends and receives to turn one layout into another.

transformers converts some models as it loads them, so that their tensors have a *stored form*, in
the checkpoint, and a *live form*, in memory. Two layouts must meet in the same form, and
`plan_reshard` chooses which.
"""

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


@dataclass(frozen=True, eq=False)
class RankPlan:
    """One rank's share of a plan. Bytes are counted in the destination's dtypes."""

    rank: int
    kept_bytes: int
    sent_bytes: int
    received_bytes: int

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 also pickled the rank's transfers, which are dropped.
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
    """The planner behind a public plan."""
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
    patterns: tuple[str, ...] | None = None
    if only is not None:
        patterns = (only,) if isinstance(only, str) else tuple(only)
    targets = dst if isinstance(dst, Sequence) else [dst]

    def plan_stored_form() -> ReshardPlan:
        plan = ReshardPlan(src, targets, nodes, patterns, devices)
        for target in targets:
            _check_not_transposed(src, target)
            _check_not_transposed(target, src)
        return plan

    layouts = (src, *targets)
    if not all(isinstance(layout, Layout) for layout in layouts):
        return plan_stored_form()  # The planner refuses it.
    converted = [layout for layout in layouts if _is_converted(layout)]
    if not converted or any(_was_traced_as_stored(layout, converted[0]) for layout in layouts):
        return plan_stored_form()

    def plan_live_form() -> ReshardPlan:
        live_names: Sequence[str] | None = patterns
        if patterns:
            live_names = _select_live(catalog_of(converted[-1].model), patterns)
        live_src = _in_live_form(src)
        live_targets = [_in_live_form(target) for target in targets]
        return ReshardPlan(live_src, live_targets, nodes, live_names, devices)

    # Try the likelier form first. If neither works, report what is wrong with the stored one.
    prefers_live = any(_may_be_a_state_dict(layout) for layout in layouts)
    first, second = plan_stored_form, plan_live_form
    if prefers_live:
        first, second = second, first
    try:
        return first()
    except PydistError as first_error:
        try:
            return second()
        except PydistError as second_error:
            raise (second_error if prefers_live else first_error) from None


def _is_converted(layout: Layout) -> bool:
    """Whether a layout's local tensors are windows of a converted model's live tensors."""
    has_windows = isinstance(layout, LiveLayout | TorchLayout)
    return has_windows and isinstance(layout.model.structure, Converted)


def _may_be_a_state_dict(layout: Layout) -> bool:
    """Whether a layout's names come with no config. Such names are taken as live, if they fit."""
    is_bare = type(layout.model.structure) is Listing and layout.model.config_json is None
    return is_bare and not isinstance(layout, TracedLayout)


def _was_traced_as_stored(layout: Layout, converted: Layout) -> bool:
    """Whether a loader was traced with the stored form, which the live form must not stand for."""
    if not isinstance(layout, TracedLayout):
        return False
    return layout.model.shapes.keys() <= set(catalog_of(converted.model).ids)


def _in_live_form(layout: Layout) -> Layout:
    """A layout with the same local tensors, whose logical tensors are the live ones."""
    if not _is_converted(layout):
        return layout
    index = index_of(layout)
    model = live_form(layout.model)
    live_dtypes = {}
    for name in model.shapes:
        stored_names = index.catalog.live[name]
        if stored_names:
            live_dtypes[name] = NAMES[int(index.dtypes[index.catalog.ids[stored_names[0]]])]
    dtype, dtypes = dtype_options(model, live_dtypes)
    return layout.model_copy(update={"model": model, "dtype": dtype, "dtypes": dtypes})


def _select_live(catalog: Catalog, only: Sequence[str]) -> list[str]:
    """The live tensors that `only` selects. Each must be selected whole."""
    chosen = {catalog.ids[name] for pattern in only for name in catalog.matching(pattern, "only")}
    selected = []
    for live, stored_names in catalog.live.items():
        is_chosen = [catalog.ids[name] in chosen for name in stored_names]
        if not any(is_chosen):
            continue
        if not all(is_chosen):
            raise PydistError(f"only= selects a part of {live}, and the other side has it whole")
        selected.append(live)
    return selected


def _check_not_transposed(converted: Layout, traced: Layout) -> None:
    """Refuse a square tensor that a traced loader transposes, and transformers does not.

    transformers tells two stored forms apart by their shapes, which fails for a square.
    """
    structure = converted.model.structure
    squares = structure.unsure if isinstance(structure, Converted) else ()
    if not squares or not isinstance(traced, TracedLayout):
        return
    catalog = catalog_of(traced.model)
    tensors = [catalog.ids[name] for name in squares if name in catalog.ids]
    for group in index_of(traced).groups:
        pieces = group.pieces()
        is_matrix = (pieces.shape[:, -2:] > 1).all(axis=1)
        pieces = pieces[np.isin(pieces.tensor, tensors) & is_matrix]
        transposed = pieces[pieces.strides[:, -2] < pieces.strides[:, -1]]
        if len(transposed):
            raise PydistError(
                f"{catalog.names[int(transposed.tensor[0])]} is square, and the traced loader "
                "transposes it where transformers does not, so the two mean different stored "
                "forms of it; it would arrive the wrong way round"
            )
