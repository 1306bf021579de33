"""Moved."""

from pydist.shell.collective import Collective  # noqa: F401, I001  # SHIM
from pydist.shell.collective import PendingMessages as Pending  # noqa: F401  # SHIM
from pydist.shell.collective import collective  # noqa: F401  # SHIM
