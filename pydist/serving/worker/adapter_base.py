"""Tells whether an engine has the base model that an adapter was trained on.

An adapter on another base gives wrong answers, and nothing shows it: the instruct model has the
same config as the pretrained one, and so has a base that something was merged into.

The trainer gives the sums of the rows and columns of a few of its weights, as
`weights/base_sums.py` finds them. A worker traces where its loader puts those, and so knows
what each of its own weights must add up to. A sum does not depend on the order of its terms, so it
holds for a weight that a kernel has rearranged. Quantised weights are left out, on either side.
"""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError
from pydist.core.geometry.pieces import PADDING, Pieces
from pydist.core.layouts.kinds.traced import ShardMetadata
from pydist.core.models.spec import ModelSpec, catalog_of
from pydist.serving.worker.coverage import partly_filled
from pydist.serving.worker.module import ModuleReceiver
from pydist.weights.base_sums import WeightSums, rounded_chunks

BASE = "base"
"""The name by which `allow_different` accepts another base model."""

_TOLERANCE = 2.0**-20
"""How far two sums may differ, as a share of the root of the sum of their terms' squares."""
_TOLERANCE_FOR_FLOAT16 = 2.0**-6
"""A value may round to another bfloat16 if it has been a float16 on only one side."""
_WATCHED_WEIGHTS = 8
_WATCHED_NUMEL = 64


def _trace_sample(
    base: ModuleReceiver, sums: Mapping[str, WeightSums]
) -> tuple[ModelSpec, ShardMetadata] | None:
    """Where the loader puts the sampled weights, or else only the vectors among them."""
    known = base.checkpoint.shapes if base.checkpoint else {}
    shapes = {
        name: weight.shape for name, weight in sums.items() if known.get(name) == weight.shape
    }
    vectors = {name: shape for name, shape in shapes.items() if len(shape) == 1}
    for chosen in (shapes, vectors):
        if not chosen:
            continue
        model = ModelSpec.from_shapes(chosen, dtypes={name: sums[name].dtype for name in chosen})
        with suppress(PydistError):
            return model, base.trace(model, model)
    return None


def _expected_sum(pieces: Pieces, names: list[str], sums: Mapping[str, WeightSums]) -> float | None:
    """What some pieces add up to, if each is made of whole rows or of whole columns."""
    total = 0.0
    boxes = zip(pieces.tensor.tolist(), pieces.start.tolist(), pieces.shape.tolist(), strict=True)
    for tensor, (row, column), (height, width) in boxes:
        weight = sums[names[tensor]]
        if width == len(weight.columns):
            total += sum(weight.rows[row : row + height])
        elif height == len(weight.rows):
            total += sum(weight.columns[column : column + width])
        else:
            return None
    return total


def _adds_up_to(weight: Tensor, expected: float, tolerance: float) -> bool:
    total = squares = 0.0
    for chunk in rounded_chunks(weight.reshape(-1, weight.shape[-1])):
        total += float(chunk.sum())
        squares += float(chunk.square().sum())
    return bool(abs(total - expected) <= tolerance * squares**0.5)


def require_same_base(base: ModuleReceiver, module: nn.Module, sample: list[WeightSums]) -> None:
    """Refuse a trainer whose sums are not those of this worker's `module`."""
    sums = {weight.name: weight for weight in sample}
    traced = _trace_sample(base, sums)
    if traced is None:
        return
    model, holding = traced
    catalog = catalog_of(model)
    names = list(catalog.names)
    all_pieces = Pieces(holding.pieces.of_width(3 + 3 * catalog.ndim)).widened(2)
    live_weights = dict(module.named_parameters(remove_duplicate=False))
    unfilled = partly_filled(holding)

    for number, held in enumerate(holding.tensors):
        live = live_weights.get(held.name)
        if live is None or held.name in unfilled or dtype_name(live.dtype) not in CASTABLE:
            continue
        pieces = all_pieces[(all_pieces.local == number) & (all_pieces.tensor != PADDING)]
        expected = _expected_sum(pieces, names, sums)
        if expected is None or pieces.shape.prod(1).sum() != live.numel() or not len(pieces):
            continue
        source = sums[names[pieces.tensor[0]]]
        has_float16 = "float16" in (source.dtype, dtype_name(live.dtype))
        if not _adds_up_to(live, expected, _TOLERANCE_FOR_FLOAT16 if has_float16 else _TOLERANCE):
            raise PydistError(
                f"its base model is not the trainer's: {source.name} has other values there. "
                "Start it on the checkpoint that the trainer has loaded, or use lora='merge', "
                f"which sends the base too. If that is meant, pass allow_different=['{BASE}']"
            )


class BaseWatch:
    """Notices, by a few of its values, that a worker's base model has been replaced or lost."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        names = [
            name
            for name, weight in module.named_parameters()
            if dtype_name(weight.dtype) in CASTABLE and weight.numel() and weight.is_contiguous()
        ]
        self._names = names[:: max(len(names) // _WATCHED_WEIGHTS, 1)]
        self._values = self._read()

    def _read(self) -> Tensor:
        weights = [self._module.get_parameter(name).detach() for name in self._names]
        heads = [weight.flatten()[:_WATCHED_NUMEL].to("cpu", torch.float32) for weight in weights]
        return torch.cat([torch.empty(0, device="cpu"), *heads])

    def require_present(self) -> None:
        """Refuse a base that a sleep has discarded."""
        if self._names and (self._values.isnan().all() or not self._values.any()):
            raise PydistError(
                "its base model is lost, as after a sleep that discards the weights. Load the base "
                "again, or let the engine keep it while it sleeps (level 1 in vLLM)"
            )

    def has_changed(self) -> bool:
        return not torch.allclose(self._read(), self._values, rtol=0, atol=0, equal_nan=True)
