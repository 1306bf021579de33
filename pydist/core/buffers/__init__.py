"""Flat buffers: many parameters laid end to end in one vector, as Megatron and DDP keep them.

A parameter's *span* is the interval of the buffer that it takes. A *bucket* is a span of whole
parameters, padded so that the data-parallel ranks can share it equally.

`buckets.py` places the parameters, and lists the intervals that hold a portion of them.
`intervals.py` checks and merges such lists. Both only compute numbers, and know no layout.
"""
