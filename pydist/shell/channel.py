"""Moved."""

from pydist.shell.collective import Collective as Collective  # SHIM
from pydist.shell.collective import collective as collective  # SHIM
