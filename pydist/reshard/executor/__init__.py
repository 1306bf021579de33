"""Carries out one rank's share of a plan. Nothing here knows of other processes.

Terms:

- A *link* is two ranks that exchange data, and a *stream* is all that crosses it in one direction.
- A *staging buffer* is the memory through which a stream passes. It has two *slots*.
- A *round* moves a part of every stream. All ranks have the same number of rounds.
- A *carrier* is whatever takes a round's bytes to the other end of some links.

`program.py` compiles a rank's transfers into three copies for each round: *pack* what is sent into
a slot, *keep* what stays on this rank, and *unpack* what has arrived. The copies hold buffer
numbers and offsets, never addresses, so they serve every run whose tensors have the same strides
and devices.

`rounds.py` is the one loop that runs them. Rounds use the two slots in turn, so one round travels
while the next is packed. The loop is a generator that yields what it waits for. A real rank blocks
in each wait; `simulate.py` steps the loops of all ranks in one process; and `unsharded.py`, which
fills a rank from whole tensors, has no carrier and never waits.
"""
