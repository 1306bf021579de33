"""Moved to machine.py."""

from pydist.serving.protocol.machine import WEIGHTS_CHANGED as CHANGED  # noqa: F401  # SHIM
