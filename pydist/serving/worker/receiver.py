"""The interface to one worker's model. Each kind of engine implements it, in its integration."""

from collections.abc import Mapping, Sequence, Set
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.spec import ModelSpec
from pydist.serving.protocol.calibration import ScaleLimit


class Receiver(Protocol):
    """One worker's model, as `EngineSync` needs it.

    Connecting calls `inspect`, then `trace` one or more times, and then `check`. None of them may
    change a weight's value, since the engine is serving. Each update calls:

    1. `weight_views`, for the weights that are written shard to shard.
    2. `begin`, just before the first write.
    3. `load`, for each batch of the tensors that are sent whole.
    4. `finish`.
    """

    device: torch.device
    memory_option: str
    """The engine's option that a user lowers to leave more of the GPU's memory free."""
    doubt: str | None
    """Why the first update must be verified, or None."""

    def inspect(
        self, model: ModelSpec, configs: Sequence[str] = (), allow_different: Sequence[str] = ()
    ) -> str | None:
        """Refuse a trainer that cannot be right for this engine.

        Returns why every tensor must go through the loader, or None if it need not.

        Args:
            model: The tensors that the trainer would send.
            configs: The JSON of each config by which the trainer's ranks compute.
            allow_different: What the user has said may differ.
        """

    def scheme(self) -> BlockFp8 | None:
        """The block FP8 in which the engine holds its weights, if it does."""

    def compressed(self, model: ModelSpec) -> ModelSpec | None:
        """What the loader gets of a model's tensors, if `load` quantises them first."""

    @property
    def checkpoint(self) -> ModelSpec | None:
        """The tensors of a checkpoint of the engine's own config, if they can be told."""

    def trace(self, model: ModelSpec, kept: ModelSpec) -> ShardMetadata:
        """Find out where the loader puts `kept`, which is some of the tensors of `model`."""

    def check(
        self,
        model: ModelSpec,
        holding: ShardMetadata,
        unused: Set[str],
        *,
        is_whole: bool,
        is_proven: bool,
    ) -> None:
        """Refuse a last trace that the engine itself would not accept.

        Args:
            model: The tensors that the trainer will send.
            holding: The result of the last trace.
            unused: The tensors that no worker loads.
            is_whole: Whether the trace covers all that the loader will get.
            is_proven: Whether `checkpoint` is known to fill no more than `model` does.
        """

    def weight_views(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        """The memory of those weights, in the form that the loader knew. It changes no value."""

    def begin(self) -> None:
        """Bring the weights into the form that the loader knew."""

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Pass whole tensors to the loader."""

    def finish(self, written: Sequence[str]) -> None:
        """Make the model ready to serve. `written` names the weights that bypassed the loader."""


@runtime_checkable
class Calibrated(Protocol):
    """A receiver that may keep scales which were measured on other weights than the trainer's."""

    def limits(self) -> Sequence[ScaleLimit]:
        """How far new weights may be from those. It is called after `inspect`."""
