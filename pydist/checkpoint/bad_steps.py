"""Moved."""

from pydist.checkpoint.writers.flaws import (
    Flaw,  # noqa: F401  # SHIM
    flaw_in_bytes,  # noqa: F401  # SHIM
    flaws_in_weights,  # noqa: F401  # SHIM
    masks_in,  # noqa: F401  # SHIM
    require_no_worse,  # noqa: F401  # SHIM
    vote_on_flaws,  # noqa: F401  # SHIM
)
