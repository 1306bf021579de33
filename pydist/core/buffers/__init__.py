"""Spans and intervals in flat buffers. Nothing here knows a layout."""
