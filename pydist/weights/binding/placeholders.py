"""Moved."""

from pydist.weights.binding.liveness import is_fsdp1 as is_fsdp1  # noqa: F401  # SHIM
from pydist.weights.binding.liveness import refuse_placeholders as refuse_placeholders  # noqa: F401  # SHIM
