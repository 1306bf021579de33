"""Frozen models and pure functions: no torch, no I/O, no environment, no global state."""
