"""Tensors in flat buffers, and intervals of them."""
