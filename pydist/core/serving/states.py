"""The states of an engine during an update. The manual draws its picture from this table.

A pause or a sleep of the user's own is no state. It is set aside while pydist holds the engine, and
applies again on `resume`. No event but a commit leads from changed weights back to serving.
"""

from typing import Literal, TypeAlias

State: TypeAlias = Literal["serving", "draining", "held", "written", "torn"]
Event: TypeAlias = Literal[
    "hold", "drained", "wrote nothing", "wrote part", "wrote all", "commit", "release"
]
Action: TypeAlias = Literal["pause", "resume", "bar"]
"""What the engine then does. To bar is to end all requests, and to refuse new ones."""

TRANSITIONS: dict[State, dict[Event, tuple[State, Action | None]]] = {
    "serving": {
        "hold": ("draining", "pause"),
        "release": ("serving", None),
    },
    "draining": {
        "hold": ("draining", "pause"),
        "drained": ("held", None),
        "release": ("serving", "resume"),
    },
    "held": {
        "hold": ("draining", "pause"),
        "wrote nothing": ("held", None),
        "wrote part": ("torn", None),
        "wrote all": ("written", None),
        "release": ("serving", "resume"),
    },
    "written": {
        "hold": ("torn", "pause"),
        "commit": ("serving", "resume"),
        "release": ("torn", "bar"),
    },
    "torn": {
        "hold": ("torn", "pause"),
        "wrote nothing": ("torn", None),
        "wrote part": ("torn", None),
        "wrote all": ("written", None),
        "release": ("torn", "bar"),
    },
}

CHANGED: frozenset[State] = frozenset({"written", "torn"})
"""In these, it serves nothing until an update succeeds."""
