"""Codecs: what happens to values on their way from a source to a destination.

| codec | file | does |
|---|---|---|
| cast | `codec.py` | Values take the destination's dtype. This is the base class. |
| blend | `blend.py` | The destination becomes an average of the source and its own old values. |
| block FP8 | `fp8.py` | The sender quantises or dequantises. |
| delta | `delta.py` | Only what has changed is sent. It lies on top of a cast or of block FP8. |

Terms:

- An *encoder* is the part of a codec that is compiled for one set of tensors. It copies out of the
  source, and gives the values that travel.
- A *transform* is the arithmetic that the copy engine does on each value where it lands.
- A *derived* tensor is one more source tensor, which a codec computes for each run.
- To *stage* a run is to do ahead, without writing, the work from which it can then be written.
- A *snapshot* is a host copy of what the other end should hold. A *page* is up to 1 MiB of it, and
  a *patch* takes a page from its old values to its new ones.

A `Runner` has one object of each codec for its whole life, asks for each run which one serves it,
and then makes only the calls that `Codec` lists. Both a delta run and a `Publisher` make and apply
their patches with `snapshot.py`.

To add a codec, with `blend.py` as the example:

1. Subclass `Codec` in a new file, and override the calls that it needs.
2. List it in `CODECS` in `builtin.py`, before the cast. Only the first codec that serves a run is
   used, so it must refuse what it displaces, such as a blend or block FP8. If it leaves the two
   ends unequal, it must also refuse `verify` and `delta`.
3. If an option chooses it, add a field to `CodecRequest`, and pass the option from `Resharder.run`
   and `Resharder.start` through `Runner.bind`. The ranks compare their transforms as text, so make
   the option a field of the transform, or else vote on it in `Runner._vote`.
4. For new arithmetic where values land, return a new `Transform` (`core/planning/transforms.py`)
   from `transform`, and register its torch form with `convert` in `copy/copier.py`. It needs no
   Rust or CUDA.

If a codec changes the dtypes or shapes that travel, the plan must say so, as
`core/planning/scaling.py` does for block FP8.
"""
