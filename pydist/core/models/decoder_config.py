"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.models.decoder import head_kind  # noqa: F401  # SHIM
from pydist.core.models.decoder import read_decoder  # noqa: F401  # SHIM
