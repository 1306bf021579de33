"""Moved."""

from pydist.shell.objects import object_to_tensor as object_to_tensor  # SHIM
from pydist.shell.objects import tensor_to_object as tensor_to_object  # SHIM
