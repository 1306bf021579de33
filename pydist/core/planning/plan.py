"""Plans: what each rank keeps, sends and receives to turn one layout into another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import catalog_of
from pydist.core.planning import forms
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
            forms.check_same_way_round(src, target)
        return plan

    def as_live() -> ReshardPlan:
        names = patterns and forms.live_selection(catalog_of(converted[-1].model), patterns)
        return ReshardPlan(
            forms.in_live_form(src), [*map(forms.in_live_form, targets)], nodes, names, devices
        )

    layouts = [layout for layout in (src, *targets) if isinstance(layout, Layout)]
    converted = list(filter(forms.is_converted, layouts))
    if not converted or len(layouts) <= len(targets):
        return as_stored()
    if any(forms.is_traced_as(layout, converted[0]) for layout in layouts):
        return as_stored()
    is_live = any(map(forms.may_be_a_state_dict, layouts))
    first, second = (as_live, as_stored) if is_live else (as_stored, as_live)
    try:
        return first()
    except PydistError as error:
        try:
            return second()
        except PydistError as other:
            raise (other if is_live else error) from None
