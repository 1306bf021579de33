"""A model under PyTorch's own parallelism: DTensor TP, FSDP2 and pipeline stages."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

from pydist.core.geometry.partition import even_sizes
from pydist.core.geometry.placement import Cut, placed_window
from pydist.core.layouts.fusion import Fused, StageTensors
from pydist.core.layouts.groups import RankGroup
from pydist.core.layouts.kinds.grid import GRID_KEYS, GridLayout
from pydist.core.layouts.naming import live_entries
from pydist.core.layouts.records import stored_as
from pydist.core.models.catalog import Logical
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

    def _cuts(self, fused: Fused, member: Logical) -> tuple[Cut, ...]:
        form, cuts = fused.form, []
        if member.split_dim is not None:
            dim = 1 - member.split_dim if form.transposed else member.split_dim
            # Fused experts keep a rank's share of the gate beside its share of the up projection.
            cuts.append(Cut(dim + bool(form.experts), _TP, self.tp, len(form.shapes)))
        if self.fsdp and form.shape:
            cuts.append(Cut(0, _DP, self.dp))
        return tuple(cuts)

    def _make_groups(self) -> Iterable[RankGroup]:
        width = self.dp * self.tp
        for stage, tensors in enumerate(self._by_stage(self._stage_sizes())):
            entries = live_entries(self.model, tensors)
            table = StageTensors(self.model, ((f, self._cuts(f, member)) for f, member in entries))
            for dp, tp in product(range(self.dp if self.fsdp else 1), range(self.tp)):
                first = stage * width + dp * self.tp + tp
                members = [first] if self.fsdp else range(first, (stage + 1) * width, self.tp)
                yield table.group(members, partial(placed_window, (dp, tp)))
