"""obstore's clients: one for each bucket, which all of a process's calls share."""

import os
import threading
from datetime import timedelta
from typing import Any

from obstore.store import ObjectStore, from_url

from pydist.checkpoint.formats.urls import StoreUrl
from pydist.checkpoint.storage.base import StoreError
from pydist.checkpoint.storage.network import client_options

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_")
"""How the names of the variables begin from which obstore reads its keys and its endpoint."""
_MOST_RETRIES = 10_000
"""So many that only the time limit ends the retries."""
_LONGEST_BACKOFF = timedelta(seconds=3)

_lock = threading.Lock()
_clients: dict[object, ObjectStore] = {}
"""A new client takes a while to load its certificates, and has no open connections."""
_first_user: int | None = None
"""The process in which obstore's threads were started."""


def require_own_threads(name: str) -> None:
    """Refuse a forked child, which would wait for ever for threads that only its parent has."""
    if _first_user not in (None, os.getpid()):
        raise StoreError(
            f"cannot reach {name} from a process that was forked after its parent had used a "
            "bucket, since the store's client does not survive a fork; start the process with "
            "multiprocessing's 'spawn' or 'forkserver', or fork before the first use"
        )


def client_for(url: StoreUrl, patience: timedelta) -> ObjectStore:
    """A client that gives a request `patience`, and retries a failed one for twice as long."""
    global _first_user
    require_own_threads(str(url))
    options: Any = client_options(url) | {"timeout": patience}
    settings = sorted(item for item in os.environ.items() if item[0].upper().startswith(_SETTINGS))
    key = url, tuple(options.items()), tuple(settings)
    retries: Any = {
        "max_retries": _MOST_RETRIES,
        "retry_timeout": 2 * patience,
        "backoff": {
            "init_backoff": timedelta(milliseconds=100),
            "max_backoff": max(min(_LONGEST_BACKOFF, patience / 4), timedelta(milliseconds=200)),
            "base": 2,
        },
    }
    # Set before the lock is taken, so that a child which inherits a held lock is refused above.
    _first_user = os.getpid()
    with _lock:
        if key not in _clients:
            _clients[key] = from_url(url.escaped, client_options=options, retry_config=retries)
        return _clients[key]
