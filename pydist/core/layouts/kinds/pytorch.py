"""A model under PyTorch's own parallelism: DTensor TP, FSDP2 and pipeline stages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from pydist.core.geometry.partition import ceil_div, even_sizes
from pydist.core.geometry.windows import ShardPlacement
from pydist.core.layouts.fusion import (
    Cuts,
    Fused,
    LiveTensors,
    PlacedTensors,
    StageTensors,
    placed_groups,
)
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.naming import live_entries
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.converted import Converted
from pydist.core.models.spec import live_form
from pydist.core.schema import Key

_DP_AXIS, _TP_AXIS = 0, 1


@stored_as("torch", GRID_KEYS | {"fsdp": Key("fsdp")})
class TorchLayout(GridLayout):
    """The names of `state_dict()`, cut by `torch.chunk`. Ranks run pp, dp, tp from slow to fast.

    TP is column- and row-wise, with the vocabulary cut by rows.

    Args:
        model: The tensors.
        dp, tp, pp: The degrees of data, tensor and pipeline parallelism.
        fsdp: Cut dim 0 of each TP shard over the `dp` ranks. Without it they are replicas.
        stages: The layers on each stage. By default spare layers go to the first stages.
        ranks: The ranks that hold the layout. By default 0 to n - 1.
        dtype, dtypes: A default floating dtype, and patterns of names with others.

    Raises:
        pydantic.ValidationError: The sizes do not fit the model.

    Example:
        >>> model = pydist.ModelSpec.from_shapes({"w": (8, 6)}, split_dims={"w": 1})
        >>> pydist.TorchLayout(model=model, dp=4, tp=2, fsdp=True).shapes(0)
        {'w': (2, 3)}
    """

    fsdp: bool = False

    def _default_stages(self, layers: int) -> Sequence[int]:
        return even_sizes(layers, self.pp)

    def _validate(self) -> None:
        self._stage_sizes()

    def _least_boxes(self) -> int:
        if not self.fsdp:
            return 0
        # Tensors of different shapes are of different kinds, so each shape's chunks are listed.
        shapes = {shape for shape in live_form(self.model).shapes.values() if shape and all(shape)}
        chunks = 0
        for rows, *_ in shapes:
            rows_per_chunk = ceil_div(rows, self.dp)
            chunks += ceil_div(rows, rows_per_chunk)
        return chunks // min(self.tp, 2)  # Cutting by TP first can leave fewer chunks.

    def _cuts(self, split_dim: int | None, ndim: int, sections: int = 1) -> Cuts:
        """A tensor's placements. TP cuts it first, and FSDP then cuts the rows of each shard."""
        cuts = []
        if split_dim is not None:
            cuts.append(ShardPlacement(split_dim, _TP_AXIS, self.tp, sections))
        if self.fsdp and ndim:
            cuts.append(ShardPlacement(0, _DP_AXIS, self.dp))
        return tuple(cuts)

    def _fused(self, tensors: Iterable[LogicalTensor]) -> Iterator[tuple[Fused, Cuts]]:
        """The entries that transformers makes of some logical tensors, with their placements."""
        for fused, member in live_entries(self.model, tensors):
            form = fused.form
            split_dim = member.split_dim
            if split_dim is not None and form.transposed:
                split_dim = 1 - split_dim
            if split_dim is not None and form.experts:
                split_dim += 1
            # Fused experts keep a rank's share of the gate beside its share of the up projection.
            yield fused, self._cuts(split_dim, len(form.shape), sections=len(form.shapes))

    def _uncut_tensors(self, tensors: Iterable[LogicalTensor]) -> PlacedTensors:
        if not isinstance(self.model.structure, Converted):
            return StageTensors(self.model, self._fused(tensors))
        entries = [(live.name, self._cuts(live.split_dim, len(live.shape))) for live in tensors]
        return LiveTensors(self.model, entries)

    def _members_at(self, stage: int) -> dict[tuple[int, ...], Sequence[int]]:
        """The positions of a stage's ranks at each (dp, tp). Without FSDP, dp ranks are alike."""
        stage_begin = stage * self.dp * self.tp
        stage_end = stage_begin + self.dp * self.tp
        if not self.fsdp:
            return {(0, tp): range(stage_begin + tp, stage_end, self.tp) for tp in range(self.tp)}
        coordinates = product(range(self.dp), range(self.tp))
        return {(dp, tp): [stage_begin + dp * self.tp + tp] for dp, tp in coordinates}

    def _make_groups(self) -> Iterable[RankGroup]:
        for stage, tensors in enumerate(self._by_stage(self._stage_sizes())):
            yield from placed_groups(self._uncut_tensors(tensors), self._members_at(stage))
