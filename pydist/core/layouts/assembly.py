"""Moved."""

from pydist.core.layouts.fusion import LiveTensors as LiveTensors  # SHIM
