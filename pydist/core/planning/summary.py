"""A plan in numbers: memory per rank, and traffic beside that of gather-and-broadcast."""

import math
from collections.abc import Callable, Generator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, groups
from pydist.core.layouts.index import LayoutIndex
from pydist.core.limits import MAX_TRANSFERS
from pydist.core.planning.pairing import UNMOVED
from pydist.core.values import Frozen


class Link(NamedTuple):
    src: int
    dst: int
    nbytes: int


class RankSummary(NamedTuple):
    rank: int
    src_bytes: int
    dst_bytes: int
    kept_bytes: int
    sent_bytes: int
    received_bytes: int


class NodeSummary(NamedTuple):
    """What a node exchanges with the others."""

    ranks: tuple[int, ...]
    sent_bytes: int
    received_bytes: int


_Traffic: TypeAlias = Callable[[int], tuple[Ints, Ints, int, list[int] | None]]
"""The native planner's, given the most links to list."""
_LISTED_AT_ONCE = 1 << 16


class _Unlisted(NamedTuple):
    traffic: _Traffic
    size: int
    busiest: Link


class PlanSummary(Frozen):
    """Traffic is counted in the destination's dtypes. `str()` gives a report."""

    ranks: tuple[RankSummary, ...]
    links: tuple[Link, ...]
    """Each pair of different ranks between which data moves."""
    kept_bytes: int
    moved_bytes: int
    cross_node_bytes: int
    broadcast_bytes: int
    """What would move if one rank gathered each tensor and sent it whole to every destination."""
    nodes: tuple[NodeSummary, ...] = ()
    """In the order of their first ranks. It is empty if there is only one."""
    predicted_seconds: float | None = None
    """What the busiest GPU's link to other nodes needs at `link_gbps`."""

    def _list_links(self) -> None:
        """A large cluster has tens of millions, so they are made when they are first asked for."""
        if unlisted := vars(self).get("_unlisted"):
            if unlisted.size > MAX_TRANSFERS:
                raise PydistError(f"the plan has {unlisted.size} links; at most 2^25 are listed")
            known = vars(self) | {"links": _links(unlisted.traffic(unlisted.size)[1])}
            object.__setattr__(self, "__dict__", {x: known[x] for x in type(self).model_fields})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name != "links":
                return super().__getattr__(name)
            self._list_links()
            return vars(self)["links"]

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        self._list_links()
        return super().__iter__()

    @model_serializer(mode="wrap")
    def _whole(self, serialize: SerializerFunctionWrapHandler) -> Any:
        self._list_links()
        return serialize(self)

    @property
    def busiest_link(self) -> Link | None:
        if isinstance(unlisted := vars(self).get("_unlisted"), _Unlisted):
            return unlisted.busiest
        return max(self.links, key=lambda link: link.nbytes, default=None)

    def __str__(self) -> str:
        def spread(values: Sequence[int], what: str = "rank") -> str:
            held = [value for value in values if value] or [0]
            low, high = in_units(min(held)), in_units(max(held))
            sizes = high if low == high else f"{low} to {high}"
            return f"{sizes} on {len(held)} {what}{'s' * (len(held) > 1)}" if held[0] else "nothing"

        _, src, dst, _, sent, received = zip(*self.ranks, strict=True)
        link, far = self.busiest_link, in_units(self.cross_node_bytes)
        times = f", {self.broadcast_bytes / self.moved_bytes:.1f}x as much" if link else ""
        rows = {
            "source memory": spread(src),
            "destination memory": spread(dst),
            "kept in place": in_units(self.kept_bytes),
            "moved": f"{in_units(self.moved_bytes)}, of which {far} between nodes",
            "sent": spread(sent),
            "received": spread(received),
            "busiest link": f"{link.src} -> {link.dst}, {in_units(link.nbytes)}"
            if link
            else "none",
            "gather and broadcast": f"would move {in_units(self.broadcast_bytes)}{times}",
        }
        if self.nodes:
            _, sent, received = zip(*self.nodes, strict=True)
            rows |= {"out of a node": spread(sent, "node"), "into a node": spread(received, "node")}
        if self.predicted_seconds is not None:
            rows["predicted time"] = f"{self.predicted_seconds:.3g} s, on the busiest GPU's link"
        return "\n".join(f"{label:<22}{text}" for label, text in rows.items())


def in_units(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{nbytes} B"


def _links(rows: Ints) -> tuple[Link, ...]:
    return tuple(map(Link, *rows.T.tolist()))


def _broadcast_bytes(src: LayoutIndex, dst: Sequence[tuple[LayoutIndex, Ints]]) -> int:
    """The gathering rank is the source's first, and receives only what it does not hold."""
    root, total = src.ranks[0], 0
    numel = np.array([*map(math.prod, src.catalog.shapes.values()), 0], np.int64)
    itemsizes = np.zeros_like(numel)
    for layout, ids in dst:
        itemsizes[ids] = ITEMSIZES[layout.dtypes]
        whole = sum((numel[ids] * ITEMSIZES[layout.dtypes]).tolist())
        total += whole * (len(layout.ranks) - layout.holds(root))
    itemsizes[UNMOVED] = 0
    pieces, held = src.shard(root).pieces, np.zeros_like(numel)
    np.add.at(held, pieces.tensor, pieces.shape.prod(axis=1))
    return int(total + sum((np.maximum(numel - held, 0) * itemsizes).tolist()))


def _far(places: Ints, ranks: Ints, loads: Ints) -> list[NodeSummary]:
    """What the ranks in each place exchange with other nodes."""
    return [
        NodeSummary(tuple(ranks[index].tolist()), *map(sum, loads[ranks[index], 3:].T.tolist()))
        for _, index in groups(places[ranks])
    ]


def summarise(
    src: LayoutIndex,
    dst: Sequence[tuple[LayoutIndex, Ints]],
    places: Ints,
    traffic: _Traffic,
    link_gbps: float | None,
) -> PlanSummary:
    """`dst` pairs each layout with its tensors' sources. `places` has nodes, and any devices."""
    is_number = isinstance(link_gbps, Real) and not isinstance(link_gbps, bool)
    if link_gbps is not None and not (is_number and 0 < link_gbps < math.inf):
        raise PydistError(f"link_gbps must be a positive number, not {link_gbps!r}")
    if link_gbps and not places[0].any():
        raise PydistError("link_gbps is for links between nodes, and all ranks are on one node")
    loads, links, count, busiest = traffic(_LISTED_AT_ONCE)
    before, after = src.nbytes(), {r: n for layout, _ in dst for r, n in layout.nbytes().items()}
    ranks = np.array(sorted(before | after))
    rows = zip(ranks.tolist(), loads[ranks, :3].tolist(), strict=True)
    kept, sent, _, far, _ = map(sum, loads.T.tolist())
    seconds = None
    if link_gbps:
        gpus = _far(places[1] if len(places) > 1 else np.arange(len(loads)), ranks, loads)
        seconds = max(max(gpu[1:]) for gpu in gpus) * 8 / 1e9 / float(link_gbps)
    summary = PlanSummary.model_construct(
        ranks=tuple(RankSummary(r, before.get(r, 0), after.get(r, 0), *its) for r, its in rows),
        links=_links(links),
        kept_bytes=kept,
        moved_bytes=sent,
        cross_node_bytes=far,
        broadcast_bytes=_broadcast_bytes(src, dst),
        nodes=tuple(_far(places[0], ranks, loads)) if places[0].any() else (),
        predicted_seconds=seconds,
    )
    if busiest and count > len(links):
        del vars(summary)["links"]
        vars(summary)["_unlisted"] = _Unlisted(traffic, count, Link(*busiest))
    return summary
