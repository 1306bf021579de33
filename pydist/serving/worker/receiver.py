"""What a worker does with its model. Each kind of engine implements it, in a folder of its own."""

from collections.abc import Mapping, Sequence, Set
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from pydist.core.layouts.kinds.traced import Holding
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.serving.protocol.calibration import Limit


class Receiver(Protocol):
    device: torch.device
    memory_option: str
    """What the user lowers to leave more of the GPU's memory free."""
    doubt: str | None
    """Why its first update must be verified."""

    def inspect(
        self, model: ModelSpec, configs: Sequence[str] = (), allow_different: Sequence[str] = ()
    ) -> str | None:
        """Refuse what cannot be right. Returns why only its loader may write it, if that is so.

        Args:
            model: The tensors that the trainer would send.
            configs: The JSON of each config by which the trainer's ranks compute.
            allow_different: What the user has said may differ.
        """

    def scheme(self) -> BlockFp8 | None: ...

    def compressed(self, model: ModelSpec) -> ModelSpec | None:
        """What its loader gets of a model's tensors, if `load` compresses them first."""

    @property
    def checkpoint(self) -> ModelSpec | None:
        """The tensors of a checkpoint of the engine's own config, if they can be told."""

    def trace(self, model: ModelSpec, kept: ModelSpec) -> Holding: ...

    def check(
        self,
        model: ModelSpec,
        holding: Holding,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        """Refuse a last trace that the engine itself would not accept.

        No worker loads the tensors in `unused`. Unless `is_whole`, its loader gets more.
        `is_proven` says that `checkpoint` asks no more.
        """

    def places(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        """Those weights' memory, as the loader sees it. Asking changes nothing."""

    def begin(self) -> None:
        """Called just before the first write."""

    def load(self, tensors: Mapping[str, Tensor]) -> None: ...

    def finish(self, written: Sequence[str]) -> None: ...


@runtime_checkable
class Calibrated(Protocol):
    """A receiver that may keep scales which were measured on other weights than the trainer's."""

    def limits(self) -> Sequence[Limit]:
        """How far new weights may be from those. `inspect` has been called."""
