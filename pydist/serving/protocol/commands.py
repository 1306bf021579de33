"""What a trainer and an engine say to each other. They are installed apart, so tests pin it."""

from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from pydist.core.job.messages import PROTOCOL
from pydist.core.values import Degree, Frozen
from pydist.serving.protocol.labels import SentVersion
from pydist.serving.protocol.states import State

InFlight: TypeAlias = Literal["wait", "abort", "keep"]
Version: TypeAlias = int | str | None
CommandName: TypeAlias = Literal[
    "status", "join", "stage", "pause", "write", "commit", "release", "leave"
]

UNHEARD = "it could not command its workers"
"""How a refusal begins whose cause no worker can have told the trainer."""


class Invitation(Frozen):
    """How an engine's workers reach the trainer, and what all on that connection must agree on."""

    address: str
    port: int
    token: str = Field(repr=False)
    world_size: int
    seconds: float
    staging_bytes: int
    keep_mapped: bool = False
    delta: bool = False
    allow_different: tuple[str, ...] = ()
    """What the user has said may differ between the trainer and the engine."""
    first: int = 0
    """The rank of the engine's first worker."""


class Command(Frozen):
    name: CommandName
    protocol: int = PROTOCOL
    update: str = ""
    """Tells one call of `Engines.update` from every other, of any trainer."""
    instance: str = ""
    epoch: int = 0
    """Both as the engine last gave them. So an order that was delayed cannot undo a later one."""
    connection: str = ""
    in_flight: InFlight = "wait"
    verify: bool = False
    version: SentVersion = None
    invitation: Invitation | None = None


class Lockstep(Frozen):
    """Engines that compute for one another, and so can only be paused and updated together."""

    name: str
    workers: Degree
    """Of all of them."""


class Profile(Frozen):
    """What does not change while an engine runs."""

    instance: str
    """No other engine has it, nor this one after a restart."""
    workers: Degree
    dtype: str
    replica_key: str | None
    """Equal for engines that hold a model alike, and so can pass its weights to one another."""
    lockstep: Lockstep | None = None


class Status(Frozen):
    """The reply to every order."""

    profile: Profile
    state: State
    epoch: int
    update: str | None
    """The one whose weights it has, whole."""
    version: SentVersion
    connection: str | None
    refusal: str | None = None
    """Why the order was not carried out."""
    notes: tuple[str, ...] = ()
    """What its workers would warn of."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that it serves. Only its frontend knows them, and adds them to a reply."""
    protocol: int = PROTOCOL


class WorkerReport(NamedTuple):
    """Of a join, a stage or a write."""

    failure: str | None = None
    has_written: bool = False
    notes: tuple[str, ...] = ()
