"""A model under PyTorch's own parallelism: DTensor TP, FSDP2 and pipeline stages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from pydist.core.geometry.partition import ceil_div, even_sizes
from pydist.core.geometry.placement import Cut
from pydist.core.layouts.fusion import Cuts, Fused, LiveTensors, StageTensors, placed_groups
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.naming import live_entries
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import Logical
from pydist.core.models.converted import Converted
from pydist.core.models.spec import live_form
from pydist.core.schema import Key

_DP, _TP = 0, 1


@stored_as("torch", GRID_KEYS | {"fsdp": Key("fsdp")})
class TorchLayout(GridLayout):
    """The names of `state_dict()`, cut by `torch.chunk`. Ranks run pp, dp, tp from slow to fast.

    TP is column- and row-wise, with the vocabulary cut by rows.

    Args:
        model: The tensors.
        dp, tp, pp: The degrees of data, tensor and pipeline parallelism.
        fsdp: Cut dim 0 of each TP shard over the `dp` ranks. Without it they are replicas.
        stages: The layers on each stage. By default spare ones go to the first stages.
        ranks: Who holds it. By default 0 to n - 1.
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
        shapes = {shape for shape in live_form(self.model).shapes.values() if shape and all(shape)}
        chunks = sum(ceil_div(shape[0], ceil_div(shape[0], self.dp)) for shape in shapes)
        return self.fsdp * chunks // min(self.tp, 2)

    def _cuts(self, split_dim: int | None, ndim: int, sections: int = 1) -> Cuts:
        cuts = [] if split_dim is None else [Cut(split_dim, _TP, self.tp, sections)]
        return (*cuts, Cut(0, _DP, self.dp)) if self.fsdp and ndim else tuple(cuts)

    def _fused(self, tensors: Iterable[Logical]) -> Iterator[tuple[Fused, Cuts]]:
        for fused, member in live_entries(self.model, tensors):
            form = fused.form
            if (dim := member.split_dim) is not None:
                dim = (1 - dim if form.transposed else dim) + bool(form.experts)
            # Fused experts keep a rank's share of the gate beside its share of the up projection.
            yield fused, self._cuts(dim, len(form.shape), len(form.shapes))

    def _make_groups(self) -> Iterable[RankGroup]:
        width = self.dp * self.tp
        for stage, tensors in enumerate(self._by_stage(self._stage_sizes())):
            table: StageTensors[Cuts] | LiveTensors[Cuts]
            if isinstance(self.model.structure, Converted):
                cuts = ((t.name, self._cuts(t.split_dim, len(t.shape))) for t in tensors)
                table = LiveTensors(self.model, cuts)
            else:
                table = StageTensors(self.model, self._fused(tensors))
            members_at: dict[tuple[int, ...], Sequence[int]] = {}
            for dp, tp in product(range(self.dp if self.fsdp else 1), range(self.tp)):
                first = stage * width + dp * self.tp + tp
                members_at[dp, tp] = (
                    [first] if self.fsdp else range(first, (stage + 1) * width, self.tp)
                )
            yield from placed_groups(table, members_at)
