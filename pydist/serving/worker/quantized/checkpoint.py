"""Reads an engine's own quantised checkpoint: which tensors are plain, and the calibration.

The calibration is the scales of activations and of the KV cache, which no trainer has. They are
read from the files, since kernels change them and a sleep loses them.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.readers.huggingface import read_tensors, weights_file
from pydist.checkpoint.readers.mapping import map_tensors
from pydist.checkpoint.storage.lookup import find_path
from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.spec import ModelSpec
from pydist.serving.protocol.calibration import ScaleLimit
from pydist.serving.worker.quantized.compression import Compression
from pydist.serving.worker.quantized.formats import format_of, method_of
from pydist.serving.worker.quantized.limits import CalibratedWeights

OF_INPUTS = re.compile(r"[._]input_(global_scale|scale|zero_point)$")
"""The names of the static scales of a matrix's inputs."""
CALIBRATED = re.compile(rf"{OF_INPUTS.pattern}|\.(q|k|v|kv|prob|output)_(scale|zero_point)$")
"""The names of all the scales that were measured with data."""
OF_CACHE = re.compile(r"\.(k|v|kv)_scale$")
"""The names of the KV cache's scales."""
_OF_SMOOTHING = re.compile(r"\.(pre_quant_scale|smooth_scale|smoother|act\.scales)$")
"""Factors that an engine applies to activations, and that the stored weights undo."""


def fp8_block(config: Mapping[str, Any]) -> Any:
    """The block's shape if a quantisation is block FP8, which the trainer's ranks make, or None."""
    return config.get("weight_block_size") if method_of(config) == "fp8" else None


def _plain_leaves(module: Any) -> set[str]:
    """The last parts of the names of layers that are nowhere quantised, such as a router's."""
    plain: set[str] = set()
    others: set[str] = set()
    for path, layer in module.named_modules():
        leaf = path.removesuffix(".base_layer").rpartition(".")[2]
        weight = layer._parameters.get("weight")
        if weight is not None and dtype_name(weight.dtype) in CASTABLE:
            plain.add(leaf)
        else:
            others.add(leaf)
    return plain - others


class QuantizedCheckpoint:
    """The files from which an engine was started. An engine with dummy weights may have none.

    Args:
        module: The engine's model, in the form that its loader knew.
        model_path: The checkpoint's folder, or its name on the hub.
        revision: The checkpoint's revision on the hub.
    """

    def __init__(self, module: Any, model_path: str, revision: str | None) -> None:
        self._model_path = model_path
        self._plain_leaves = _plain_leaves(module)
        self._fused = getattr(module, "packed_modules_mapping", {}).values()
        parameter_names = [name for name, _ in module.named_parameters()]
        self._input_scales = list(filter(OF_INPUTS.search, parameter_names))
        self._has_smoothing = any(map(_OF_SMOOTHING.search, parameter_names))

        # Gemma's norms, which other architectures borrow, multiply by one more than their weights.
        class_names = (type(layer).__name__ for layer in module.modules())
        is_centred = any(re.match("Gemma.*Norm", name) for name in class_names)
        self._norm_offset = 1.0 if is_centred else 0.0

        self._stored: dict[str, StoredTensor] = {}
        with suppress(PydistError):
            folder = find_path(model_path, weights=False, revision=revision)
            if file := weights_file(folder, folder.names(), None):
                self._stored = dict(read_tensors(file))

    def _matching(self, pattern: re.Pattern[str]) -> dict[str, StoredTensor]:
        return {name: stored for name, stored in self._stored.items() if pattern.search(name)}

    def calibration(self, model: ModelSpec, device: torch.device) -> dict[str, Tensor]:
        """The checkpoint's scales of activations and of the KV cache, which the trainer lacks."""
        self._refuse_smoothing(model)
        stored = self._matching(CALIBRATED)
        if self._input_scales and not any(map(OF_INPUTS.search, stored)):
            raise PydistError(
                f"no trainer has its {abbreviate(self._input_scales)}, "
                f"and {self._model_path} does not either"
            )
        return {
            name: scale.to(device, copy=True)
            for name, scale in map_tensors(stored).items()
            if name not in model.shapes
        }

    def _refuse_smoothing(self, model: ModelSpec) -> None:
        """Refuse smoothing factors, which would be applied to weights that no longer undo them."""
        if not self._has_smoothing:
            return
        stored = map_tensors(self._matching(_OF_SMOOTHING))
        factors = {name: factor for name, factor in stored.items() if name not in model.shapes}
        active = [name for name, factor in factors.items() if bool((factor != 1).any())]
        if active:
            raise PydistError(
                f"it scales activations by {abbreviate(active)}, which only its checkpoint's "
                "weights undo; serve a checkpoint that was quantised without smoothing"
            )

    def limits(
        self, model: ModelSpec, input_scales: list[str], cache_scales: list[str] | None
    ) -> list[ScaleLimit]:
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
        """What quantises the trainer's tensors as this checkpoint's were."""

        def is_plain(name: str) -> bool:
            if name in self._stored:
                return self._stored[name].dtype in CASTABLE
            return name.removesuffix(".weight").rpartition(".")[2] in self._plain_leaves

        return Compression(format_of(config), model, dtype, is_plain, self._fused)
