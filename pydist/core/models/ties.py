"""Moved."""

# fmt: off
from pydist.core.models.listing import resolve_ties  # noqa: F401  # SHIM
