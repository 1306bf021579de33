"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.models.names import Skip  # noqa: F401  # SHIM
from pydist.core.models.names import is_prediction_layer  # noqa: F401  # SHIM
