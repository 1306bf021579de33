"""Keeps live inference engines on a trainer's weights."""
