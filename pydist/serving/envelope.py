"""Commands and statuses as JSON, with a check that both sides speak the same protocol.

A trainer and an engine are installed apart, and their versions of pydist may differ. An engine that
cannot take a command replies with its versions in place of a status.
"""

import json
import secrets
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import ValidationError

from pydist.core.errors import PydistError, explain
from pydist.core.job.messages import PROTOCOL
from pydist.serving.protocol.commands import Activity, Command, Status
from pydist.serving.protocol.tenants import Tenants


def version_mismatch(engine_version: object) -> PydistError:
    """The error for an engine that has another version of pydist."""
    return PydistError(
        f"it has pydist {engine_version!s:.40}, and the trainer {version('pydist')}; "
        "install the same pydist on both sides"
    )


def encode_command(command: Command) -> str:
    """A command as JSON. A status command offers an instance id, for an engine that has none."""
    if command.name == "status":
        command = command.model_copy(update={"instance": secrets.token_hex(8)})
    return command.model_dump_json()


def decode_status(reply: dict[str, Any], **profile_changes: object) -> Status:
    """The status in an engine's reply, with any fields of its profile that the client knows."""
    if reply.get("protocol") != PROTOCOL:
        raise version_mismatch(reply.get("pydist", "of an unknown version"))
    if "unfit" in reply:
        raise PydistError(str(reply["unfit"]))
    try:
        status = Status.model_validate(reply)
    except ValidationError as error:
        raise PydistError(f"it did not answer as pydist does ({explain(error)})") from None
    profile = status.profile.model_copy(update=profile_changes)
    return status.model_copy(update={"profile": profile})


def merge_replies(replies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One reply for a server that has several machines, as vLLM has one for each dp rank.

    It is that of the machine which is worst off, since the server is only as ready as that one.
    """
    unanswered = [reply for reply in replies if "state" not in reply]
    if unanswered or len(replies) == 1:
        return (unanswered or replies)[0]

    def trouble(reply: dict[str, Any]) -> tuple[bool, ...]:
        state = reply["state"]
        return bool(reply["refusal"]), reply["is_pausing"], state == "torn", state != "serving"

    merged = dict(max(replies, key=trouble))
    merged["profile"] = replies[0]["profile"]
    merged["epoch"] = max(reply["epoch"] for reply in replies)
    merged["notes"] = list(dict.fromkeys(note for reply in replies for note in reply["notes"]))
    merged["activity"] = {
        fact: any(reply["activity"][fact] for reply in replies) for fact in Activity.model_fields
    }
    for name in ("update", "version", "connection"):
        if any(reply[name] != merged[name] for reply in replies):
            merged[name] = None
    return merged


def _versions() -> dict[str, Any]:
    return {"protocol": PROTOCOL, "pydist": version("pydist")}


def unfit_reply(reason: str) -> dict[str, Any]:
    """The reply of an engine that cannot take a command at all, in place of a status."""
    return _versions() | {"unfit": reason}


def handle_encoded(
    text: str,
    get_tenants: Callable[[str], Tenants],
    reply: Callable[[dict[str, Any]], None],
) -> None:
    """The engine's side: decode a command, hand it to its state machine, and encode the reply.

    `get_tenants` is given an instance id, in case it has to make the machines first.
    """
    if json.loads(text).get("protocol") != PROTOCOL:
        reply(_versions())
        return
    command = Command.model_validate_json(text)
    # With dp, a server has several machines. All get the same status command, and so the same id.
    instance = command.instance if command.name == "status" else secrets.token_hex(8)
    try:
        tenants = get_tenants(instance)
        tenants.require_fit(command)
    except PydistError as error:
        reply(unfit_reply(str(error)))
        return
    tenants.handle(command, lambda status: reply(status.model_dump(mode="json")))
