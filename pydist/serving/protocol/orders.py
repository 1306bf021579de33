"""Moved to commands.py."""

from pydist.serving.protocol.commands import Command as Command  # SHIM
from pydist.serving.protocol.commands import InFlight as InFlight  # SHIM
