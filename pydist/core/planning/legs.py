"""Moved."""

from pydist.core.planning.tables import OWN_MESSAGE_BYTES as OWN_MESSAGE_BYTES  # SHIM
