"""Moves and converts bytes between tensors. It knows views, and no layout."""
