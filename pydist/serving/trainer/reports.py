"""What `Engines` tells of an update, and of an engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydist.core.planning.report import ReshardReport
from pydist.serving.protocol.coordinator import Standing
from pydist.serving.protocol.commands import Version


@dataclass(frozen=True)
class UpdateReport:
    """What `Engines.update` did.

    Attributes:
        version: As it was given.
        paused_seconds: The longest that an engine was paused, with its wait for running requests.
        transfer: This rank's, summed over the engines.
    """

    version: Version
    paused_seconds: float
    transfer: ReshardReport
    _figures: tuple[tuple[str, float], ...] = field(default=(), repr=False, compare=False)

    def metrics(self) -> dict[str, float]:
        """Flat, for `wandb.log`: seconds by phase, and the bytes and GB/s of the whole trainer."""
        figures = {"paused_seconds": self.paused_seconds, **dict(self._figures)}
        return {f"pydist/{name}": float(value) for name, value in figures.items()}


class EngineStatus(NamedTuple):
    state: Standing
    version: Version
    """As `update` was given it. None where the engine has no whole version that pydist knows."""
