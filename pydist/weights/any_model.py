"""Moved."""

from pydist.weights.describing import model_for as model_for  # SHIM
