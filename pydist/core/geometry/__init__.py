"""Boxes, windows and strides as plain numbers. Nothing here knows a tensor's name or a model.

A *box* is a start and a size in each dim of a tensor. The same elements are described in four
forms, each suited to one job:

    window        What a rank keeps of one tensor: some ranges of each dim. Layouts state their
                  sharding in windows. (`windows.py`)
    piece         A box of a logical tensor, with the offset and strides at which it lies in a
                  rank's local tensor. Every layout comes down to pieces, and the planner
                  intersects them. Counts are in elements. (`pieces.py`)
    view          A strided box in a numbered buffer, with offset and strides in bytes. Plans hand
                  views to the code that copies. (`views.py`)
    strided copy  A map from elements of one flat tensor to elements of another. Two such maps can
                  be chained, which is how a trace follows a loader's slices and transposes. The
                  result is then cut into pieces. (`strided_copy.py`)

A rank may have millions of pieces and views, so `Pieces` and `Views` are each one int64 array with
a row per item, and properties that name its columns. All rows of an array have the same number of
dims: a box with fewer gets leading dims of size one.

`partition.py` has the arithmetic of cutting a sequence into consecutive parts.
"""
