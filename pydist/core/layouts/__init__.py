"""What a layout is: which boxes of which logical tensors each rank holds, and where it keeps them.

Layouts know models and engines, and nothing of plans. Tensor, pipeline and expert parallelism,
FSDP, fused weights, padding and checkpoint files are all just lists of pieces.

Terms:
    logical tensor: A whole tensor of the model, as a checkpoint stores it.
    local tensor: A tensor that one rank has in memory.
    piece: A box of a logical tensor, and where it lies in a local tensor. Padding is a piece too.
    group: Ranks that hold one list of pieces alike. A rank may be in several groups.
    shard: All that one rank holds: the local tensors and pieces of all its groups.
    window: What a rank keeps of a tensor, as ranges along each dim.
    kind: Logical tensors that the same groups hold in the same boxes, such as one weight of every
        layer. A kind is listed and planned once.
    box table: For each kind, which groups hold which boxes.

A `Layout` (`layout.py`) is a small, frozen description, which can be compared, pickled and written
as JSON (`records.py`). A subclass has one real job: `_make_groups`, which yields `RankGroup`s
(`groups.py`). The subclasses are in `kinds/` and `engines/`.

The rest of pydist reads a layout through its `LayoutIndex` (`index.py`), which is made on demand.
It gives one rank's `Shard`, and the `BoxTable` (`box_table.py`) that the planner intersects. Pieces
are rows of arrays there, and become `Piece` objects (`piece.py`) only for users. The work grows
with the number of different shards, and not with the number of replicas.

The built-in layouts make their groups in one way: fuse some logical tensors, and keep a window of
the result (`fusion.py`). `naming.py` knows which tensors transformers fuses in memory.

To add a layout, subclass `Layout` or `GridLayout`, write `_make_groups`, and give it a JSON form
with `records.stored_as`. List its module below.
"""

import importlib

# Each kind of layout registers its JSON form as it is imported, and `Layout.from_json` needs them
# all. They build on this package's own files, and so are imported by name. An error message lists
# the kinds in this order.
for _module in (
    "engines.megatron",
    "engines.vllm",
    "kinds.explicit",
    "kinds.live",
    "kinds.quantized",
    "kinds.traced",
    "kinds.pytorch",
):
    importlib.import_module(f"{__name__}.{_module}")
