"""Orders and statuses as text. A trainer and an engine are installed apart, and may not match."""

import json
import secrets
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from pydantic import ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.job.messages import PROTOCOL
from pydist.serving.protocol.machine import EngineStateMachine
from pydist.serving.protocol.commands import Command, Status


def unequal(theirs: object) -> PydistError:
    return PydistError(
        f"it has pydist {theirs!s:.40}, and the trainer {version('pydist')}; "
        "install the same pydist on both sides"
    )


def text_of(order: Command) -> str:
    """An engine takes its name from the first trainer that asks about it."""
    changes = {"instance": secrets.token_hex(8)} if order.name == "status" else {}
    return order.model_copy(update=changes).model_dump_json()


def status_of(reply: dict[str, Any], **profile: object) -> Status:
    if reply.get("protocol") != PROTOCOL:
        raise unequal(reply.get("pydist", "of an unknown version"))
    if "unfit" in reply:
        raise PydistError(str(reply["unfit"]))
    try:
        status = Status.model_validate(reply)
    except ValidationError as error:
        raise PydistError(f"it did not answer as pydist does ({explain(error)})") from None
    return status.model_copy(update={"profile": status.profile.model_copy(update=profile)})


def answer(
    text: str,
    machine_of: Callable[[str], EngineStateMachine],
    reply: Callable[[dict[str, Any]], None],
) -> None:
    """The engine's side. `machine_of` is given a name for it, in case it has none yet."""
    sender = {"protocol": PROTOCOL, "pydist": version("pydist")}
    if json.loads(text).get("protocol") != PROTOCOL:
        return reply(sender)
    order = Command.model_validate_json(text)
    try:
        # With dp, a server has several machines. All get this order, and so take the same name.
        machine = machine_of(order.instance if order.name == "status" else secrets.token_hex(8))
    except PydistError as error:
        return reply(sender | {"unfit": str(error)})
    return machine.handle(order, lambda status: reply(status.model_dump(mode="json")))
