"""What the layouts on a grid of data, tensor and pipeline parallel ranks have in common."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout
from pydist.core.models.catalog import LogicalTensor
from pydist.core.models.decoder import Decoder
from pydist.core.models.spec import catalog_of, live_form
from pydist.core.schema import Key
from pydist.core.values import Count, Degree, Row

GRID_KEYS = {"dp": Key("dp"), "tp": Key("tp"), "pp": Key("pp"), "stages": Key("stages")}


class GridLayout(Layout):
    """A layout on dp x tp x pp ranks, whose layers are divided among the pipeline stages."""

    dp: Degree = 1
    tp: Degree = 1
    pp: Degree = 1
    stages: Row[Count] | None = None
    """The number of layers on each pipeline stage."""

    @property
    def _size(self) -> int:
        return self.dp * self.tp * self.pp

    @abstractmethod
    def _default_stages(self, layers: int) -> Sequence[int]:
        """The number of layers on each stage, where `stages` is not given."""

    def _stage_sizes(self) -> Sequence[int]:
        """The number of layers on each stage. It refuses sizes that do not fit the model."""
        layers = live_form(self.model).structure.layers
        if self.stages is None:
            if self.pp > max(layers, 1):
                fix = f"use pp={layers} or less" if layers else "give from_shapes its layers="
                raise PydistError(f"the model has {layers} layers, too few for pp={self.pp}; {fix}")
            return self._default_stages(layers)
        if len(self.stages) != self.pp or sum(self.stages) != layers:
            raise PydistError(
                f"stages must be {self.pp} counts that add up to the model's {layers} layers, "
                f"not {self.stages}"
            )
        return self.stages

    def _by_stage(self, sizes: Sequence[int]) -> list[list[LogicalTensor]]:
        """Each stage's tensors. Those outside the layers go to the first stage or the last."""
        stage_ends = list(accumulate(sizes[:-1]))
        stages: list[list[LogicalTensor]] = [[] for _ in sizes]
        for tensor in catalog_of(live_form(self.model)).tensors:
            stages[bisect_right(stage_ends, tensor.layer)].append(tensor)
        return stages

    @property
    def _decoder(self) -> Decoder:
        """The model's structure, for layouts that must know each tensor's role."""
        if not isinstance(self.model.structure, Decoder):
            raise PydistError(
                f"{type(self).__name__} must know each tensor's role, which shapes alone do not "
                "tell; make the model with ModelSpec.from_hf_config(config, family=...)"
            )
        return self.model.structure
