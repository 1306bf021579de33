"""What the trainer asks of an engine. Each kind of engine implements it, in a folder of its own."""

from abc import ABC, abstractmethod

from pydist.serving.protocol.commands import Command, Status


class EngineClient(ABC):
    """Its calls raise PydistError if the engine was not started for pydist, and else RankError."""

    name: str
    """How messages call the engine."""
    is_local = False
    """Whether each of the trainer's ranks holds a part of it. Otherwise rank 0 alone calls it."""

    @abstractmethod
    def examine(self) -> list[str]:
        """Refuse an engine that cannot be updated. Returns what will make its updates slow."""

    @abstractmethod
    def order(self, order: Command) -> Status:
        """Give it to the engine's `Machine`. It is called in a thread, and may never return."""
