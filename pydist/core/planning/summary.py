"""A plan in numbers: memory per rank, and traffic beside that of gather-and-broadcast."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydist.core.dtypes import ITEMSIZES
from pydist.core.geometry.views import Ints
from pydist.core.layouts.index import LayoutIndex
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

    @property
    def busiest_link(self) -> Link | None:
        return max(self.links, key=lambda link: link.nbytes, default=None)

    def __str__(self) -> str:
        def spread(values: Sequence[int]) -> str:
            held = [value for value in values if value] or [0]
            low, high = in_units(min(held)), in_units(max(held))
            sizes = high if low == high else f"{low} to {high}"
            return f"{sizes} on {len(held)} rank{'s' * (len(held) > 1)}" if held[0] else "nothing"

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
        return "\n".join(f"{label:<22}{text}" for label, text in rows.items())


def in_units(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{nbytes} B"


def _memory(layout: LayoutIndex, size: int) -> Ints:
    memory, ranks = np.zeros(size, np.int64), np.array(layout.ranks)
    for group in layout.groups:
        sizes = ITEMSIZES[layout.dtypes_of(locals_ := group.locals())].tolist()
        nbytes = sum(math.prod(x.shape) * size for x, size in zip(locals_, sizes, strict=True))
        memory[ranks[np.asarray(group.members)]] += nbytes
    return memory


def _broadcast_bytes(src: LayoutIndex, dst: Sequence[tuple[LayoutIndex, Ints]]) -> int:
    """The gathering rank is the source's first, and receives only what it does not hold."""
    root, total = src.ranks[0], 0
    numel = np.array([*map(math.prod, src.catalog.shapes.values()), 0], np.int64)
    itemsizes = np.zeros_like(numel)
    for layout, ids in dst:
        itemsizes[ids] = ITEMSIZES[layout.dtypes]
        whole = int((numel[ids] * ITEMSIZES[layout.dtypes]).sum())
        total += whole * (len(layout.ranks) - layout.holds(root))
    itemsizes[UNMOVED] = 0
    pieces, held = src.shard(root).pieces, np.zeros_like(numel)
    np.add.at(held, pieces.tensor, pieces.shape.prod(axis=1))
    return total + int((np.maximum(numel - held, 0) * itemsizes).sum())


def summarise(
    src: LayoutIndex, dst: Sequence[tuple[LayoutIndex, Ints]], nodes: Ints, traffic: Ints
) -> PlanSummary:
    """`dst` pairs each layout with its tensors' sources. `traffic` is (src, dst, bytes) rows."""
    local = traffic[:, 0] == traffic[:, 1]
    links = traffic[~local]
    table = np.zeros((len(nodes), len(RankSummary._fields)), np.int64)
    table[:, 0], table[:, 1] = np.arange(len(nodes)), _memory(src, len(nodes))
    table[:, 2] = sum(_memory(layout, len(nodes)) for layout, _ in dst)
    table[traffic[local, 0], 3] = traffic[local, 2]
    np.add.at(table[:, 4], links[:, 0], links[:, 2])
    np.add.at(table[:, 5], links[:, 1], links[:, 2])
    ranks = sorted({*src.ranks, *(rank for layout, _ in dst for rank in layout.ranks)})
    return PlanSummary(
        ranks=table[ranks].tolist(),
        links=links.tolist(),
        kept_bytes=int(traffic[local, 2].sum()),
        moved_bytes=int(links[:, 2].sum()),
        cross_node_bytes=int(links[nodes[links[:, 0]] != nodes[links[:, 1]], 2].sum()),
        broadcast_bytes=_broadcast_bytes(src, dst),
    )
