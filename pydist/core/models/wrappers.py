"""Moved."""

# ruff: noqa: I001
# fmt: off
from pydist.core.models.names import WRAPPER_COMPONENTS as HIDDEN  # noqa: F401  # SHIM
from pydist.core.models.names import unwrapped  # noqa: F401  # SHIM
from pydist.core.models.names import plain_names  # noqa: F401  # SHIM
from pydist.core.models.names import path_components as visible  # noqa: F401  # SHIM
from pydist.core.models.names import own_names  # noqa: F401  # SHIM
from pydist.core.models.names import leading_wrappers  # noqa: F401  # SHIM
from pydist.core.models.names import likely_cause  # noqa: F401  # SHIM
