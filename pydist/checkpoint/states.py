"""Moved."""

from pydist.checkpoint.readers.huggingface import (
    current_state,  # noqa: F401  # SHIM
    read_listing,  # noqa: F401  # SHIM
)
from pydist.checkpoint.writers.states import (
    kinds_listed,  # noqa: F401  # SHIM
    remember_state,  # noqa: F401  # SHIM
    remove_states,  # noqa: F401  # SHIM
    states_at_stake,  # noqa: F401  # SHIM
)
