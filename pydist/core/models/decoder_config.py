"""Moved."""

# fmt: off
from pydist.core.models.decoder import head_kind  # noqa: F401  # SHIM
