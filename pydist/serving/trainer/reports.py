"""The values that `Engines` returns. They are apart from it, so that unpickling loads no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydist.core.planning.report import ReshardReport
from pydist.serving.protocol.commands import WeightVersion
from pydist.serving.protocol.coordinator import Standing


@dataclass(frozen=True)
class UpdateReport:
    """What `Engines.update` did.

    Attributes:
        version: The version that `update` was given.
        paused_seconds: The longest that an engine was paused, with its wait for running requests.
        transfer: This rank's report of the transfers, summed over the engines.
    """

    version: WeightVersion
    paused_seconds: float
    transfer: ReshardReport
    _figures: tuple[tuple[str, float], ...] = field(default=(), repr=False, compare=False)

    def metrics(self) -> dict[str, float]:
        """Flat, for `wandb.log`: seconds by phase, and the bytes and GB/s of the whole trainer."""
        figures = {"paused_seconds": self.paused_seconds, **dict(self._figures)}
        return {f"pydist/{name}": float(value) for name, value in figures.items()}


class EngineStatus(NamedTuple):
    """What `Engines.status` has found out about one engine."""

    state: Standing
    version: WeightVersion
    """The version that `update` was given, or None if pydist knows of no whole version there."""
