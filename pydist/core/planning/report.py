"""What one run did on one rank."""

from dataclasses import dataclass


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
