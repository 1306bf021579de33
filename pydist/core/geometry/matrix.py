"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.values import FrozenMatrix  # noqa: F401  # SHIM
from pydist.core.values import Matrix  # noqa: F401  # SHIM
