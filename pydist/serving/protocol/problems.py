"""What went wrong in a step, and in a whole call of the trainer's, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydist.serving.protocol.steps import Difference, StepFault


class UpdateFailure(NamedTuple):
    """Why one engine has missed an update."""

    fault: StepFault
    fate: str
    """What is known of the engine now, as a clause of the error message."""
    may_be_changed: bool
    """Whether any of the engine's weights may have been written."""


class ConnectFailure(NamedTuple):
    """The first engine that could not be added, and why."""

    engine: str
    fault: StepFault


@dataclass
class Problems:
    """What went wrong in one step, on all ranks together. It is false if no command failed."""

    silent: dict[str, StepFault] = field(default_factory=dict)
    """The engines that gave no status."""
    refused: dict[str, StepFault] = field(default_factory=dict)
    """The engines that replied, and did not carry the command out."""
    workers_unreached: set[str] = field(default_factory=set)
    """Those of `refused` that did not pass the command on to their workers."""
    out_of_date: set[str] = field(default_factory=set)
    """Those of `refused` that may carry the command out if it is sent again."""
    transfer: StepFault | None = None
    """The failure of the trainer's own part on the connection."""
    differences: list[Difference] = field(default_factory=list)
    """What a verify has found."""

    def __bool__(self) -> bool:
        return bool(self.silent or self.refused or self.transfer)

    @property
    def by_engine(self) -> dict[str, StepFault]:
        return self.silent | self.refused

    def cause(self, engine: str) -> StepFault:
        """The best explanation of why the step failed for an engine."""
        refusal = self.refused.get(engine)
        if self.transfer is None:
            # An engine with no fault of its own has failed for another's.
            return self.silent.get(engine) or refusal or next(iter(self.by_engine.values()))
        if refusal and refusal.is_superseded:
            return refusal

        # The transfer's fault says more than the refusals and timeouts that follow from it. But it
        # cannot know why an engine was out of reach, or why the workers never got the command.
        silence = self.silent.get(engine)
        if silence and not silence.timed_out:
            return self.transfer._replace(text=f"{self.transfer.text}; {silence.text}")
        if refusal and engine in self.workers_unreached:
            return self.transfer._replace(text=refusal.text)
        return self.transfer
