"""Reads a user's model: its tensors, their placements, and what its loader does. It writes none."""
