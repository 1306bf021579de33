"""Keeps live inference engines on a trainer's weights. The files here serve both sides."""
