"""Moved."""

from pydist.copy.memory import Joined as Joined  # SHIM
from pydist.copy.memory import Spans as Spans  # SHIM
from pydist.copy.memory import Strided as Strided  # SHIM
