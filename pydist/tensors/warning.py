"""Warnings that point at the user's line, however deep in pydist they arise."""

import sys
import traceback
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    names = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    outermost = max(i for i, name in enumerate(names) if name.startswith("pydist."))
    warnings.warn(message, category, stacklevel=outermost + 2)
