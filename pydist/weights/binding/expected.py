"""Moved."""

from pydist.integrations.torch.dtensor import local_tensor as local_tensor  # SHIM
