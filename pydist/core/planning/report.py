"""What one run did on one rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ReshardReport:
    """Bytes are counted in the destination's dtypes."""

    written: tuple[str, ...]
    """The destination's tensors that were written, by the layout's names."""
    ignored: tuple[str, ...]
    """Entries of either side's weights that the layouts do not know."""
    kept_bytes: int
    sent_bytes: int
    received_bytes: int
    staging_bytes: int
    """The staging that this rank holds or reads."""
    messages: int
    """Point-to-point sends of data."""
    shared_peers: tuple[int, ...]
    p2p_peers: tuple[int, ...]
    seconds: float
    routes: Mapping[int, str] = field(default_factory=dict, hash=False)
    """By peer: "direct pull", "CUDA IPC", "NCCL", "shared memory" or "gloo". Where only one
    direction is pulled, the other's route follows an "and".
    """

    wire_bytes: int = -1
    """What this rank really sent, in the dtypes that travel, with headers and digests. If it is
    not given, it is `sent_bytes`.
    """
    changed_share: float | None = None
    """With `delta`: how much of what this rank sends differs from what it last sent."""

    def __post_init__(self) -> None:
        if self.wire_bytes < 0:
            vars(self)["wire_bytes"] = self.sent_bytes

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"routes": {}} | state)
        self.__post_init__()


def joined(reports: Sequence[ReshardReport]) -> ReshardReport:
    """Of runs that came one after another."""
    return ReshardReport(
        written=tuple(dict.fromkeys(name for each in reports for name in each.written)),
        ignored=tuple(dict.fromkeys(name for each in reports for name in each.ignored)),
        kept_bytes=sum(each.kept_bytes for each in reports),
        sent_bytes=sum(each.sent_bytes for each in reports),
        received_bytes=sum(each.received_bytes for each in reports),
        staging_bytes=max((each.staging_bytes for each in reports), default=0),
        messages=sum(each.messages for each in reports),
        shared_peers=tuple(sorted({peer for each in reports for peer in each.shared_peers})),
        p2p_peers=tuple(sorted({peer for each in reports for peer in each.p2p_peers})),
        seconds=sum(each.seconds for each in reports),
        routes={peer: route for each in reports for peer, route in each.routes.items()},
        wire_bytes=sum(each.wire_bytes for each in reports),
        changed_share=reports[0].changed_share if reports else None,
    )
