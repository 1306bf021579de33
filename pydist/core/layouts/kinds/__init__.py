"""The layouts that belong to no engine. They differ in where their pieces come from.

    pytorch.py    `TorchLayout`: computed from the sizes of a dp x tp x pp grid.
    live.py       `LiveLayout`: read off the placements of a running model's tensors.
    traced.py     `TracedLayout`: learnt by watching a loader, and kept as arrays.
    explicit.py   `ExplicitLayout`: written out by the user, piece by piece.
    quantized.py  `QuantizedLayout`: any other layout in block FP8, with scales beside the codes.

`grid.py` has the base class of the layouts on a grid, the engines' included. `unsharded.py` takes
whole tensors, in files or in a dict, as a `LiveLayout` in which nothing is cut.

Pickles and layout JSON name these classes and their fields, so neither may be renamed. In two of
them, ranks that hold the same thing share one record, and a rank's *seat* says which is its own.
"""
