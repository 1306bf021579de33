"""The states of an engine during an update. The manual draws its picture from this table.

A pause or a sleep of the user's own is no state. It is set aside during pydist's pause, and
applies again on `resume`. No event but a commit leads from changed weights back to serving.
"""

from typing import Literal, TypeAlias

State: TypeAlias = Literal["serving", "draining", "paused", "written", "torn"]
Event: TypeAlias = Literal[
    "pause", "drained", "wrote nothing", "wrote part", "wrote all", "commit", "release"
]
Action: TypeAlias = Literal["stop", "resume", "bar"]
"""What the engine then does. To bar is to end all requests, and to refuse new ones."""

TRANSITIONS: dict[State, dict[Event, tuple[State, Action | None]]] = {
    "serving": {
        "pause": ("draining", "stop"),
        "release": ("serving", None),
    },
    "draining": {
        "pause": ("draining", "stop"),
        "drained": ("paused", None),
        "release": ("serving", "resume"),
    },
    "paused": {
        "pause": ("draining", "stop"),
        "wrote nothing": ("paused", None),
        "wrote part": ("torn", "bar"),
        "wrote all": ("written", None),
        "release": ("serving", "resume"),
    },
    "written": {
        "pause": ("torn", "stop"),
        "commit": ("serving", "resume"),
        "release": ("torn", "bar"),
    },
    "torn": {
        "pause": ("torn", "stop"),
        "wrote nothing": ("torn", None),
        "wrote part": ("torn", "bar"),
        "wrote all": ("written", None),
        "release": ("torn", "bar"),
    },
}

CHANGED: frozenset[State] = frozenset({"written", "torn"})
"""In these, it serves nothing until an update succeeds."""
