"""Folders and object stores, and the versions that are published in them."""
