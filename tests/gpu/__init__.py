"""Run with `pytest -m gpu`, on real cards or on the simulated one. Imports no transformers."""
