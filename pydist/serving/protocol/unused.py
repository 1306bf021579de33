"""Which of a trainer's tensors an engine may go without.

An engine that does not load a trained tensor serves another model than the one that is trained.
But many a tensor reaches no engine and is not missed: a buffer, a head that is frozen, a part of
the architecture that this server does not run.
"""

import re
from collections.abc import Iterable, Set
from typing import NamedTuple

from pydist.core.layouts.kinds.unsharded import worth_naming
from pydist.core.models.block_fp8 import SCALE_SUFFIX
from pydist.core.models.prediction import prediction_numbers_of, prediction_tensors
from pydist.core.models.spec import ModelSpec, catalog_of

_BLOCK = re.compile(r"(.*?\.\d+)\.")
"""Its group is a numbered layer's path."""
_TOWER = re.compile(
    r"(^|\.)(visual|(vision|audio|image|video)_\w+|embed_(vision|audio)"
    r"|multi_?modal_projector|mm_projector|talker|code2wav|token2wav)\."
)
"""The parts of a multimodal model that text does not pass through."""
_STATISTICS = (".running_mean", ".running_var", ".inv_freq")
_NEVER_TRAINED = ("bool", "int32", "int64")


class Untrained(NamedTuple):
    """The logical tensors that the trainer knows it does not train."""

    buffers: Set[str] = frozenset()
    frozen: Set[str] = frozenset()


def block_of(name: str) -> str:
    """The numbered layer that a tensor is in, as "model.layers.3", or "" if it is in none."""
    block = _BLOCK.match(name)
    return block[1] if block else ""


def missed(
    unused: Iterable[str], model: ModelSpec, untrained: Untrained, checkpoint: ModelSpec | None
) -> list[str]:
    """Those of the unused tensors that an engine would be wrong without.

    Args:
        unused: The tensors of `model` that no worker of the engine loads.
        model: The trainer's tensors.
        untrained: What the trainer knows of them.
        checkpoint: The tensors of the engine's own architecture, if they are known.
    """
    unused = set(unused)
    used = model.shapes.keys() - unused
    used_blocks = {block_of(name) for name in used} - {""}
    used_towers = {_tower_of(name) for name in used}
    numbers = prediction_numbers_of(model) or (checkpoint and prediction_numbers_of(checkpoint))
    predicting = set(prediction_tensors(unused, numbers or range(0)))
    stored_otherwise = _of_same_live_tensors(model, checkpoint) if checkpoint and unused else set()

    def is_spare(name: str) -> bool:
        weight = name.removesuffix(SCALE_SUFFIX)
        if checkpoint is not None and (weight in checkpoint.shapes or weight in checkpoint.tied):
            # The engine leaves it out of its own checkpoint too.
            return True
        if name in stored_otherwise and _tower_of(name) in used_towers - {None}:
            # So it does with a tower's last layers, whose names its checkpoint spells otherwise.
            return True
        if name in untrained.buffers or name.endswith(_STATISTICS):
            return True
        if model.dtype_of(name) in _NEVER_TRAINED or 0 in model.shapes[name]:
            return True
        if block_of(name) in used_blocks:
            # Frozen or not, it takes part in what a layer that the engine runs computes.
            return False
        if name in predicting:
            return True
        if name in untrained.frozen and not _is_further_block(name, used_blocks):
            return True
        tower = _tower_of(name)
        return tower is not None and tower not in used_towers

    return [name for name in worth_naming(unused) if not is_spare(name)]


def _of_same_live_tensors(model: ModelSpec, checkpoint: ModelSpec) -> set[str]:
    """Those of a model's tensors that transformers loads into a tensor which `checkpoint` fills."""
    filled = {*catalog_of(checkpoint).live, *checkpoint.shapes}
    live = catalog_of(model).live
    return {name for live_name in filled & live.keys() for name in live[live_name]}


def _tower_of(name: str) -> str | None:
    """The path of the vision or audio tower that a tensor is in, or None."""
    tower = _TOWER.search(name)
    return name[: tower.end()] if tower else None


def _is_further_block(name: str, used_blocks: Set[str]) -> bool:
    """Whether a tensor is in a later layer of a stack whose first layer the engine runs."""
    stack = block_of(name).rpartition(".")[0]
    return f"{stack}.0" in used_blocks
