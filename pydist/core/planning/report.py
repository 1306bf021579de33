"""What one run did on one rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ReshardReport:
    """What one run of a plan did on one rank. Bytes are counted in the destination's dtypes."""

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
    """The ranks with which this one shares memory, so that no message is sent."""
    p2p_peers: tuple[int, ...]
    """The ranks with which it exchanges point-to-point messages."""
    seconds: float
    routes: Mapping[int, str] = field(default_factory=dict, hash=False)
    """Each peer's route: "direct pull", "CUDA IPC", "NCCL", "shared memory" or "gloo". Where only
    one direction is pulled, the other's route follows an "and".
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
        # Early releases pickled no routes and no wire bytes.
        vars(self).update({"routes": {}} | state)
        self.__post_init__()


def join_reports(reports: Sequence[ReshardReport]) -> ReshardReport:
    """One report for several runs that came one after another."""
    return ReshardReport(
        written=tuple(dict.fromkeys(name for report in reports for name in report.written)),
        ignored=tuple(dict.fromkeys(name for report in reports for name in report.ignored)),
        kept_bytes=sum(report.kept_bytes for report in reports),
        sent_bytes=sum(report.sent_bytes for report in reports),
        received_bytes=sum(report.received_bytes for report in reports),
        staging_bytes=max((report.staging_bytes for report in reports), default=0),
        messages=sum(report.messages for report in reports),
        shared_peers=tuple(sorted({peer for report in reports for peer in report.shared_peers})),
        p2p_peers=tuple(sorted({peer for report in reports for peer in report.p2p_peers})),
        seconds=sum(report.seconds for report in reports),
        routes={peer: route for report in reports for peer, route in report.routes.items()},
        wire_bytes=sum(report.wire_bytes for report in reports),
        changed_share=reports[0].changed_share if reports else None,
    )
