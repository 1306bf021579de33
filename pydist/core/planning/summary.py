"""A plan in numbers: memory per rank, and traffic beside that of gather-and-broadcast."""

import math
from collections.abc import Callable, Generator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from pydist.core.dtypes import ITEMSIZES
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.layouts.index import LayoutIndex
from pydist.core.limits import MAX_TRANSFERS
from pydist.core.planning.pairing import UNMOVED
from pydist.core.planning.tables import PairedLayout
from pydist.core.values import Frozen

_LISTED_AT_ONCE = 1 << 16
"""A summary with more links than this lists them only when they are asked for."""


class Link(NamedTuple):
    """A row of `PlanSummary.links`: the bytes that one rank sends to another.

    Attributes:
        src, dst: The rank that sends, and the rank that receives.
        nbytes: The bytes that travel, in the destination's dtypes.

    Example:
        >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
        >>> pydist.plan_reshard(layout, layout.with_ranks([1])).summary().links
        (Link(src=0, dst=1, nbytes=16),)
    """

    src: int
    dst: int
    nbytes: int


class RankSummary(NamedTuple):
    """A row of `PlanSummary.ranks`: one rank's memory and traffic.

    Attributes:
        rank: The rank.
        src_bytes, dst_bytes: The size of its local tensors in the source and in the destination.
        kept_bytes: What it copies from its own source to its own destination.
        sent_bytes, received_bytes: What it exchanges with other ranks, relayed bytes included.

    Example:
        >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
        >>> pydist.plan_reshard(layout, layout.with_ranks([1])).summary().ranks[0].sent_bytes
        16
    """

    rank: int
    src_bytes: int
    dst_bytes: int
    kept_bytes: int
    sent_bytes: int
    received_bytes: int


class NodeSummary(NamedTuple):
    """A row of `PlanSummary.nodes`: what one node exchanges with the others.

    Attributes:
        ranks: The plan's ranks on the node.
        sent_bytes, received_bytes: What leaves the node, and what enters it.

    Example:
        >>> layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (4,)}))
        >>> pydist.plan_reshard(layout, layout.with_ranks([1]), nodes="ab").summary().nodes[0]
        NodeSummary(ranks=(0,), sent_bytes=16, received_bytes=0)
    """

    ranks: tuple[int, ...]
    sent_bytes: int
    received_bytes: int


_CountTraffic: TypeAlias = Callable[[int], tuple[Ints, Ints, int, list[int] | None]]
"""Runs the native planner over a whole plan, given the most links to list.

It returns the rows of `_RankLoads`, the rows of the listed `Link`s, the number of all links, and
the row of the busiest.
"""


class _RankLoads(NamedTuple):
    """The columns of the native planner's table of bytes, each indexed by rank."""

    kept: Ints
    sent: Ints
    received: Ints
    sent_to_other_nodes: Ints
    received_from_other_nodes: Ints


class _UnlistedLinks(NamedTuple):
    """What a summary keeps in place of its links, until they are asked for."""

    count_traffic: _CountTraffic
    size: int
    busiest: Link


class PlanSummary(Frozen):
    """A plan's memory and traffic, counted in the destination's dtypes. `str()` gives a report."""

    ranks: tuple[RankSummary, ...]
    links: tuple[Link, ...]
    """Each pair of different ranks between which data moves."""
    kept_bytes: int
    moved_bytes: int
    cross_node_bytes: int
    broadcast_bytes: int
    """What would move if one rank gathered each tensor and sent it whole to every destination."""
    nodes: tuple[NodeSummary, ...] = ()
    """The nodes, in the order of their first ranks. It is empty if there is only one node."""
    predicted_seconds: float | None = None
    """The time that the busiest GPU's link to other nodes needs at `link_gbps`."""

    def _list_links(self) -> None:
        """List the links if that was put off. A large cluster has tens of millions of them."""
        unlisted = vars(self).get("_unlisted")
        if unlisted is None:
            return
        if unlisted.size > MAX_TRANSFERS:
            raise PydistError(f"the plan has {unlisted.size} links; at most 2^25 are listed")
        _, link_rows, _, _ = unlisted.count_traffic(unlisted.size)
        values = vars(self) | {"links": _links(link_rows)}
        # Keep the fields in their declared order, and drop `_unlisted`.
        fields = {name: values[name] for name in type(self).model_fields}
        object.__setattr__(self, "__dict__", fields)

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
        """The link that carries the most bytes, or None if nothing moves between ranks."""
        unlisted = vars(self).get("_unlisted")
        if isinstance(unlisted, _UnlistedLinks):
            return unlisted.busiest
        return max(self.links, key=lambda link: link.nbytes, default=None)

    def __str__(self) -> str:
        busiest = "none"
        broadcast = f"would move {in_units(self.broadcast_bytes)}"
        link = self.busiest_link
        if link:
            busiest = f"{link.src} -> {link.dst}, {in_units(link.nbytes)}"
            broadcast += f", {self.broadcast_bytes / self.moved_bytes:.1f}x as much"
        cross_node = in_units(self.cross_node_bytes)
        rows = {
            "source memory": _spread([rank.src_bytes for rank in self.ranks], "rank"),
            "destination memory": _spread([rank.dst_bytes for rank in self.ranks], "rank"),
            "kept in place": in_units(self.kept_bytes),
            "moved": f"{in_units(self.moved_bytes)}, of which {cross_node} between nodes",
            "sent": _spread([rank.sent_bytes for rank in self.ranks], "rank"),
            "received": _spread([rank.received_bytes for rank in self.ranks], "rank"),
            "busiest link": busiest,
            "gather and broadcast": broadcast,
        }
        if self.nodes:
            rows["out of a node"] = _spread([node.sent_bytes for node in self.nodes], "node")
            rows["into a node"] = _spread([node.received_bytes for node in self.nodes], "node")
        if self.predicted_seconds is not None:
            rows["predicted time"] = f"{self.predicted_seconds:.3g} s, on the busiest GPU's link"
        return "\n".join(f"{label:<22}{text}" for label, text in rows.items())


def in_units(nbytes: int) -> str:
    """A size for people to read, such as "1.5 GiB"."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    if power == 0:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.1f} {'KMGTP'[power - 1]}iB"


def _spread(sizes_bytes: Sequence[int], noun: str) -> str:
    """The range of the sizes that are not zero, such as "1.0 KiB to 2.0 KiB on 3 ranks"."""
    sizes = [size for size in sizes_bytes if size]
    if not sizes:
        return "nothing"
    smallest = in_units(min(sizes))
    largest = in_units(max(sizes))
    amount = largest if smallest == largest else f"{smallest} to {largest}"
    plural = "s" if len(sizes) > 1 else ""
    return f"{amount} on {len(sizes)} {noun}{plural}"


def summarise(
    src: LayoutIndex,
    destinations: Sequence[PairedLayout],
    locations: Ints,
    count_traffic: _CountTraffic,
    link_gbps: float | None,
) -> PlanSummary:
    """A plan's summary. `locations` has a row of each rank's node, and perhaps one of devices."""
    nodes = locations[0]
    is_number = isinstance(link_gbps, Real) and not isinstance(link_gbps, bool)
    if link_gbps is not None and not (is_number and 0 < link_gbps < math.inf):
        raise PydistError(f"link_gbps must be a positive number, not {link_gbps!r}")
    if link_gbps and not nodes.any():
        raise PydistError("link_gbps is for links between nodes, and all ranks are on one node")

    load_rows, link_rows, link_count, busiest = count_traffic(_LISTED_AT_ONCE)
    loads = _RankLoads(*load_rows.T)
    rank_summaries = _rank_summaries(src, destinations, loads)
    ranks = np.array([summary.rank for summary in rank_summaries])

    seconds = None
    if link_gbps:
        # Unless devices are given, each rank has a GPU of its own.
        gpus = locations[1] if len(locations) > 1 else np.arange(len(load_rows))
        by_gpu = _cross_node_traffic(gpus, ranks, loads)
        busiest_bytes = max(max(gpu.sent_bytes, gpu.received_bytes) for gpu in by_gpu)
        seconds = busiest_bytes * 8 / 1e9 / float(link_gbps)

    summary = PlanSummary.model_construct(
        ranks=rank_summaries,
        links=_links(link_rows),
        kept_bytes=_total(loads.kept),
        moved_bytes=_total(loads.sent),
        cross_node_bytes=_total(loads.sent_to_other_nodes),
        broadcast_bytes=_broadcast_bytes(src, destinations),
        nodes=_cross_node_traffic(nodes, ranks, loads) if nodes.any() else (),
        predicted_seconds=seconds,
    )
    if busiest and link_count > len(link_rows):
        # Without the field, reading it goes to `__getattr__`, which lists the links.
        del vars(summary)["links"]
        vars(summary)["_unlisted"] = _UnlistedLinks(count_traffic, link_count, Link(*busiest))
    return summary


def _total(sizes: Ints) -> int:
    """The exact sum, which may not fit 64 bits."""
    return int(sum(sizes.tolist()))


def _links(rows: Ints) -> tuple[Link, ...]:
    return tuple(map(Link, *rows.T.tolist()))


def _rank_summaries(
    src: LayoutIndex, destinations: Sequence[PairedLayout], loads: _RankLoads
) -> tuple[RankSummary, ...]:
    src_bytes = src.nbytes()
    dst_bytes: dict[int, int] = {}
    for paired in destinations:
        dst_bytes |= paired.layout.nbytes()
    kept = loads.kept.tolist()
    sent = loads.sent.tolist()
    received = loads.received.tolist()
    return tuple(
        RankSummary(
            rank=rank,
            src_bytes=src_bytes.get(rank, 0),
            dst_bytes=dst_bytes.get(rank, 0),
            kept_bytes=kept[rank],
            sent_bytes=sent[rank],
            received_bytes=received[rank],
        )
        for rank in sorted(src_bytes | dst_bytes)
    )


def _cross_node_traffic(location: Ints, ranks: Ints, loads: _RankLoads) -> tuple[NodeSummary, ...]:
    """What the ranks at each location, which is a node or a GPU, exchange with other nodes."""
    summaries = []
    for _, positions in indices_by_key(location[ranks]):
        members = ranks[positions]
        sent_bytes = _total(loads.sent_to_other_nodes[members])
        received_bytes = _total(loads.received_from_other_nodes[members])
        summaries.append(NodeSummary(tuple(members.tolist()), sent_bytes, received_bytes))
    return tuple(summaries)


def _broadcast_bytes(src: LayoutIndex, destinations: Sequence[PairedLayout]) -> int:
    """The bytes that gathering each tensor on the source's first rank, and broadcasting it, moves.

    That rank receives only what it does not hold.
    """
    root = src.ranks[0]
    # These arrays are by source tensor, and UNMOVED and PADDING find their last item.
    numel = np.array([*map(math.prod, src.catalog.shapes.values()), 0], np.int64)
    itemsizes = np.zeros_like(numel)
    broadcast_bytes = 0
    for layout, source_ids in destinations:
        itemsizes[source_ids] = ITEMSIZES[layout.dtypes]
        model_bytes = _total(numel[source_ids] * ITEMSIZES[layout.dtypes])
        receivers = len(layout.ranks) - 1 if layout.holds(root) else len(layout.ranks)
        broadcast_bytes += model_bytes * receivers
    itemsizes[UNMOVED] = 0

    pieces = src.shard(root).pieces
    held = np.zeros_like(numel)
    np.add.at(held, pieces.tensor, pieces.shape.prod(axis=1))
    gathered_bytes = _total(np.maximum(numel - held, 0) * itemsizes)
    return gathered_bytes + broadcast_bytes
