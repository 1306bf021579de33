"""Boxes, ranges and strides as plain numbers. Nothing here knows a name, a model or a rank."""
