"""The pure core: it describes models and layouts, and decides what moves where.

Nothing here imports torch, does I/O, reads the environment or keeps global state. A rank is always
an argument. So one process can work out, and test, what any rank of a job of any size would do.

The packages build on one another in this order:

    geometry/   boxes, windows and strides, as plain numbers
    models/     a model's logical tensors: their names, shapes and dtypes
    buffers/    where parameters lie in a flat buffer
    layouts/    which boxes of the logical tensors each rank holds
    planning/   which rank sends which box to which other, and in which round
    job/        a process's rank in its job, and what ranks tell one another

All of them use the files beside this one: the two errors (`errors.py`), the limits on input
(`limits.py`), dtypes by name (`dtypes.py`), the frozen base class and its field types
(`values.py`), and the JSON forms of frozen values (`schema.py`).

A public description, such as a `ModelSpec` or a `Layout`, is small, frozen, and validated when it
is made. What the code works on is derived from it on first use, usually as numpy arrays with a row
for each item, because a large model has millions of pieces.

Throughout, a *dim* belongs to a tensor and an *axis* to a mesh of ranks. Intervals are half-open.
Counts are in elements, unless a name or a docstring says bytes.
"""
