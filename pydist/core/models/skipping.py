"""Moved."""

# fmt: off
from pydist.core.models.names import SkipPatterns as Skip  # noqa: F401  # SHIM
from pydist.core.models.names import is_prediction_layer  # noqa: F401  # SHIM
