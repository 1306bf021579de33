"""Moved to machine.py."""

from pydist.serving.protocol.machine import WEIGHTS_CHANGED as CHANGED  # SHIM

__all__ = ["CHANGED"]  # SHIM
