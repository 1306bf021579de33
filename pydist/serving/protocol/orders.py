"""Moved to commands.py."""

from pydist.serving.protocol.commands import Command as Command  # noqa: F401  # SHIM
from pydist.serving.protocol.commands import InFlight as InFlight  # noqa: F401  # SHIM
