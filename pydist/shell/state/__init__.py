"""Saves and loads a whole training run."""
