"""What an engine's own quantised checkpoint tells: which tensors are plain, and the calibration.

That is the scales of activations and of the KV cache, which no trainer has. They are read from the
files, since kernels change them and a sleep loses them.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pydist.checkpoint.formats.checkpoint import Stored
from pydist.checkpoint.readers.folder import file_names, read_tensors, weights_file
from pydist.checkpoint.readers.hub import local_path, locate
from pydist.checkpoint.readers.mapping import mapped
from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.models.spec import ModelSpec
from pydist.serving.protocol.calibration import Limit
from pydist.serving.worker.quantized.compression import Compression
from pydist.serving.worker.quantized.formats import format_of, method_of
from pydist.serving.worker.quantized.limits import CalibratedWeights

OF_INPUTS = re.compile(r"[._]input_(global_scale|scale|zero_point)$")
CALIBRATED = re.compile(rf"{OF_INPUTS.pattern}|\.(q|k|v|kv|prob|output)_(scale|zero_point)$")
OF_CACHE = re.compile(r"\.(k|v|kv)_scale$")
_OF_SMOOTHING = re.compile(r"\.(pre_quant_scale|smooth_scale|smoother|act\.scales)$")
"""Factors that an engine applies to activations, and that the stored weights undo."""


def fp8_block(config: Mapping[str, Any]) -> Any:
    """None unless it is block FP8, which the trainer's ranks make themselves."""
    return config.get("weight_block_size") if method_of(config) == "fp8" else None


def _plain_leaves(module: Any) -> set[str]:
    """The last names of modules of which none is quantised, such as routers."""
    plain, others = set[str](), set[str]()
    for path, layer in module.named_modules():
        weight = layer._parameters.get("weight")
        is_plain = weight is not None and dtype_name(weight.dtype) in CASTABLE
        (plain if is_plain else others).add(path.removesuffix(".base_layer").rpartition(".")[2])
    return plain - others


class QuantizedCheckpoint:
    """`module` is the engine's, as its loader knew it. Dummy weights may have no files."""

    def __init__(self, module: Any, place: str, revision: str | None) -> None:
        self._place, self._stored = place, dict[str, Stored]()
        self._plain_leaves = _plain_leaves(module)
        self._fused = getattr(module, "packed_modules_mapping", {}).values()
        self._needed = [name for name, _ in module.named_parameters() if OF_INPUTS.search(name)]
        self._smoothing = [x for x, _ in module.named_parameters() if _OF_SMOOTHING.search(x)]
        # Gemma's norms, which other architectures borrow, multiply by one more than their weights.
        is_centred = any(re.match("Gemma.*Norm", type(x).__name__) for x in module.modules())
        self._norm_offset = 1.0 if is_centred else 0.0
        with suppress(PydistError):
            folder = local_path(place) or locate(place, weights=False, revision=revision)
            if file := weights_file(folder, file_names(folder), None):
                self._stored = dict(read_tensors(file))

    def calibration(self, model: ModelSpec, device: torch.device) -> dict[str, Tensor]:
        """The checkpoint's scales of activations and of the KV cache, which the trainer lacks."""
        self._refuse_smoothing(model)
        found = {name: x for name, x in self._stored.items() if CALIBRATED.search(name)}
        if self._needed and not any(map(OF_INPUTS.search, found)):
            raise PydistError(
                f"no trainer has its {some(self._needed)}, and {self._place} does not either"
            )
        kept = {name: x for name, x in mapped(found).items() if name not in model.shapes}
        return {name: scale.to(device, copy=True) for name, scale in kept.items()}

    def _refuse_smoothing(self, model: ModelSpec) -> None:
        """Such factors would stay, and be applied to weights that no longer undo them."""
        if not self._smoothing:
            return
        stored = {name: x for name, x in self._stored.items() if _OF_SMOOTHING.search(name)}
        factors = {name: x for name, x in mapped(stored).items() if name not in model.shapes}
        active = [name for name, factor in factors.items() if bool((factor != 1).any())]
        if active:
            raise PydistError(
                f"it scales activations by {some(active)}, which only its checkpoint's weights "
                "undo; serve a checkpoint that was quantised without smoothing"
            )

    def limits(
        self, model: ModelSpec, input_scales: list[str], cache_scales: list[str] | None
    ) -> list[Limit]:
        """How far the trainer's weights may be from these, for those scales to fit.

        `cache_scales` is None if every layer has some, from another file than the checkpoint's.
        """
        if not input_scales and cache_scales == []:
            return []
        weights = CalibratedWeights(self._stored, model, self._norm_offset)
        return [*weights.limits_for_inputs(input_scales), *weights.limits_for_cache(cache_scales)]

    def compression(
        self, config: Mapping[str, Any], model: ModelSpec, dtype: torch.dtype
    ) -> Compression:
        def is_plain(name: str) -> bool:
            if name in self._stored:
                return self._stored[name].dtype in CASTABLE
            return name.removesuffix(".weight").rpartition(".")[2] in self._plain_leaves

        return Compression(format_of(config), model, dtype, is_plain, self._fused)
