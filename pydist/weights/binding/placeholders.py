"""Moved."""

from pydist.integrations.torch.fsdp import is_fsdp1 as is_fsdp1  # SHIM
from pydist.weights.binding.liveness import refuse_placeholders as refuse_placeholders  # SHIM
