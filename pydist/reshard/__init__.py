"""Runs a plan: moves weights from one layout to another, between processes or within one.

Terms:

- A *run* is one execution of a plan, on that step's tensors. A *dense* run sends every value.
- A *link* is two ranks that exchange data. A *route* is a way between them, such as NCCL, and a
  *transport* is the code for a route.
- *Staging* is the memory that a rank uses beyond its weights: a *staging buffer* for each link or
  route, and *scratch* for casts and for changes of device.
- A *codec* is what happens to values on their way: a cast, a blend, block FP8 or delta.

`Resharder` is the public face of a `Runner`, which engines and saves use directly. A run has five
steps, all in `runner.py`:

1. Each rank binds its tensors to the plan, and chooses the codec (`codecs/`).
2. In one ballot, the ranks check that they have the same plan, options and Resharder
   (`identity.py`), and say what they need set up. Any error so far reaches every rank.
3. They set up what any of them needs (`connections.py`). Links whose receiver can map the sender's
   tensors are read directly, and `wiring.py` gives each other link a transport and a staging buffer
   (`transports/`). All of this is kept for later runs.
4. Each rank runs its rounds of copies (`executor/`). This is the first write, and a failure from
   here on leaves the destination partial.
5. A last ballot tells every rank that all have finished. If the run is verified, the two ends of
   each transfer are compared first (`verification.py`), and what differs is sent again by a slower
   way (`retry.py`).

`started.py` does the same in a thread, while the caller computes.
"""
