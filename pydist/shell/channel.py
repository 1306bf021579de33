"""Moved."""

from pydist.shell.collective import Collective as Collective  # SHIM
from pydist.shell.collective import PendingMessages as Pending  # noqa: F401  # SHIM
from pydist.shell.collective import collective as collective  # SHIM
