"""Moved."""

from pydist.weights.discovery import own_rank as own_rank  # SHIM
