"""Reads and writes checkpoint folders."""
