"""Moved."""

from pydist.core.layouts.kinds.live import stored_model_of as stored_model_of  # SHIM
from pydist.core.layouts.kinds.live import with_live_form as with_live_form  # SHIM
