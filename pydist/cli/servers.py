"""`pydist doctor URL...`: whether each server can be updated, and if not, what it lacks."""

from collections.abc import Sequence
from datetime import timedelta

from pydist.core.errors import PydistError, RankError, some
from pydist.serving.protocol.orders import Command
from pydist.serving.protocol.states import CHANGED
from pydist.serving.trainer.builtin import client_for, listed_engines

_TIMEOUT = timedelta(seconds=60)


def examine(urls: Sequence[str], api_key: str | None) -> bool:
    """Print the report, and return whether all are ready. No server is paused or changed."""
    are_ready = True
    for url in listed_engines(urls):
        client = client_for(url, api_key, _TIMEOUT)
        try:
            remarks, status = client.examine(), client.order(Command(name="status"))
        except (PydistError, RankError) as error:
            print(f"{url}: PROBLEM: {error}")
            are_ready = False
            continue
        if status.state != "serving":
            harm = "serves nothing" if status.state in CHANGED else "is paused"
            remarks.append(f"it is {status.state}, and {harm} until an update succeeds")
        if status.adapters:
            adapters = some(status.adapters)
            remarks.append(f"it serves the adapters {adapters}, so an update needs allow_adapters")
        version = "none yet" if status.update is None else status.version
        profile = f"{status.profile.workers} workers in {status.profile.dtype}"
        print("; ".join([f"{url}: ready, with {profile}; version: {version}", *remarks]))
    return are_ready
