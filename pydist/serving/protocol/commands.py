"""The messages between a trainer and an engine: commands, and the statuses that answer them.

The two sides are installed apart, so `PROTOCOL` must be raised with any change to a field here.

An engine stamps each sample with the version of its weights, and trainers tell by that how old a
sample is. So an engine's label must change whenever its weights do, and must be something that the
engine can carry.
"""

import operator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from pydantic import BeforeValidator, Field, PlainSerializer

from pydist.core.errors import PydistError
from pydist.core.job.messages import PROTOCOL
from pydist.core.values import Degree, Frozen

CommandName: TypeAlias = Literal[
    "status",  # Only reply.
    "join",  # The workers connect to the trainer.
    "stage",  # With `delta`, the workers take in patches while the engine serves.
    "pause",  # Stop serving. Said again, it waits on for that, and renews the lease.
    "write",  # The workers take the weights. Unless it is in lockstep, it then commits.
    "commit",  # Serve the new weights.
    "release",  # Give the update up. Serve again, if the weights are whole.
    "verify",  # The workers compare their weights with the trainer's, and write nothing.
    "leave",  # The workers close their connection.
]
EngineState: TypeAlias = Literal[
    "serving",  # pydist is not holding it.
    "draining",  # It starts no new request, and waits for those that are running.
    "paused",  # It runs nothing, and has its old weights.
    "written",  # It runs nothing, and has all the new weights.
    "torn",  # Its weights may be a mixture, and it rejects requests.
]
InFlight: TypeAlias = Literal["wait", "abort", "keep"]
"""What a pause does with running requests."""
WeightVersion: TypeAlias = int | str | None

_MOST_VERSION_CHARACTERS = 256
"""Engines copy the label into every batch of outputs."""
_DIGITS = "digits"


def checked_version(version: Any) -> WeightVersion:
    """A user's version as a plain int or str. A version that an engine cannot carry is refused."""
    if version is None:
        return None
    if not isinstance(version, bool):
        # A step counter may be a numpy integer, or a tensor of one.
        with suppress(TypeError):
            version = int(operator.index(version))

    limit = _MOST_VERSION_CHARACTERS
    if type(version) is int:
        # The text is not made first, since Python refuses to print a huge integer.
        if abs(version) >= 10**limit:
            raise PydistError(f"version has over {limit} digits; give a shorter one")
        return version

    # The slice makes a plain string of an instance of a subclass.
    text = str(version)[:]
    if not 0 < len(text) <= limit:
        raise PydistError(
            f"version must have from 1 to {limit} characters, not {len(text)}; "
            "give a step's number or a short name"
        )
    if not text.isprintable():
        raise PydistError(f"version must be printable text on one line, not {text!a}")
    return text


def label_of(version: WeightVersion, update: str) -> int | str:
    """The version that an engine reports after an update. An unversioned update gets a new one."""
    return f"unversioned-{update}" if version is None else version


def _encode_version(version: WeightVersion) -> object:
    """vLLM passes replies between its processes as msgpack, and dies of an integer over 64 bits."""
    if isinstance(version, int) and not -(2**63) <= version < 2**63:
        return {_DIGITS: str(version)}
    return version


def _decode_version(value: object) -> WeightVersion:
    if isinstance(value, dict) and list(value) == [_DIGITS]:
        value = int(str(value[_DIGITS]))
    return checked_version(value)


_WireVersion: TypeAlias = Annotated[
    WeightVersion, BeforeValidator(_decode_version), PlainSerializer(_encode_version)
]


class Invitation(Frozen):
    """How an engine's workers reach the trainer, and what all on that connection must agree on."""

    address: str
    port: int
    token: str = Field(repr=False)
    """The connection's key."""
    world_size: int
    """The number of the trainer's ranks and of all invited workers."""
    seconds: float
    """The timeout of each wait on the connection."""
    staging_bytes: int
    may_grow_staging: bool = False
    """Whether an update may take more staging, where a sleep has left every GPU room for it."""
    keep_mapped: bool = False
    delta: bool = False
    allow_different: tuple[str, ...] = ()
    """What the user has said may differ between the trainer and the engine."""
    first: int = 0
    """The rank of the engine's first worker on the connection."""


class Owner(NamedTuple):
    """A trainer's claim to an engine. Of two claims the greater wins, and that is the newer."""

    since: int
    """When the claim was made, in nanoseconds, or just after any that the engine had by then."""
    name: str
    """The trainer's host and process, for messages."""


class Command(Frozen):
    """What a trainer tells an engine to do."""

    name: CommandName
    protocol: int = PROTOCOL
    update: str = ""
    """An id that tells one call of `Engines.update` from every other, of any trainer."""
    weights_id: str = ""
    """Equal for updates that bring the same weights. By default it is `update`."""
    adapter: str = ""
    """The name of the LoRA adapter that the command is about. "" is the base model."""
    owner: Owner | None = None
    instance: str = ""
    epoch: int = 0
    """`instance` and `epoch` repeat the engine's last status, so that a command that was delayed
    cannot undo a later one."""
    connection: str = ""
    """The id of the connection that a join opens, or that the workers are to use or leave."""
    wakes: bool = True
    """Whether weights that the engine's user has put to sleep may be woken."""
    in_flight: InFlight = "wait"
    keep_kv_cache: bool = False
    drain_seconds: float | None = None
    """A pause that waits aborts the requests that still run after this long."""
    pause_seconds: float | None = None
    """A pause is refused if the engine has not stopped after this long."""
    reply_seconds: float | None = None
    """A pause replies after this long at the latest, even if it is still waiting for requests."""
    lease_seconds: float | None = None
    """A pause ends by itself this long after it was last asked for."""
    verify: bool = False
    version: _WireVersion = None
    invitation: Invitation | None = None
    """Only a join has one."""


class Lockstep(Frozen):
    """Engines that compute for one another, and so can only be paused and updated together."""

    name: str
    workers: Degree
    """The number of workers in all these engines."""


class Profile(Frozen):
    """The facts about an engine that do not change while it runs."""

    instance: str
    """An id that no other engine has, nor this engine after a restart."""
    workers: Degree
    dtype: str
    replica_key: str | None
    """Equal for engines that hold a model alike, and so can pass its weights to one another."""
    lockstep: Lockstep | None = None
    cannot_keep_kv: str | None = None
    """Why `keep_kv_cache` is refused, as a sentence that names the setting and the way out."""


class Activity(Frozen):
    """What an engine is doing for its user, apart from any update."""

    is_busy: bool = False
    """Whether it has requests that a pause would have to wait for."""
    is_paused_by_user: bool = False
    is_asleep: bool = False
    """Whether its user has freed any of its memory, such as the KV cache."""
    are_weights_asleep: bool = False


class Status(Frozen):
    """An engine's reply to every command."""

    profile: Profile
    state: EngineState
    epoch: int
    """It grows with each join, pause, commit and release."""
    update: str | None
    """The `weights_id` of the weights that the engine has, whole."""
    version: _WireVersion
    connection: str | None
    owner: Owner | None = None
    activity: Activity = Activity()
    """As it was at the last status command."""
    is_pausing: bool = False
    """Whether a pause has begun, and has neither stopped the engine nor failed yet."""
    refusal: str | None = None
    """Why the command was not carried out."""
    was_out_of_date: bool = False
    """Whether the refusal is only because the engine has moved on, so that a retry may succeed."""
    workers_unreached: bool = False
    """Whether the engine could not pass the command on. No worker has then told the trainer why."""
    notes: tuple[str, ...] = ()
    """The warnings of the engine's workers."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that the engine serves. Only its frontend knows them, and adds them."""
    protocol: int = PROTOCOL


class WorkerReport(NamedTuple):
    """What one worker tells its engine after a command that it took part in."""

    failure: str | None = None
    has_written: bool = False
    """Whether any of the worker's weights may have changed."""
    notes: tuple[str, ...] = ()
