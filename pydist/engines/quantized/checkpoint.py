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

from pydist.core.dtypes import CASTABLE, dtype_name
from pydist.core.errors import PydistError, some
from pydist.core.formats.checkpoint import Stored
from pydist.core.models.spec import ModelSpec
from pydist.engines.quantized.compression import Compression
from pydist.engines.quantized.formats import format_of, method_of
from pydist.shell.checkpoints.folder import file_names, read_tensors, weights_file
from pydist.shell.checkpoints.hub import local_path, locate
from pydist.shell.checkpoints.mapping import mapped

OF_INPUTS = re.compile(r"[._]input_(global_scale|scale|zero_point)$")
CALIBRATED = re.compile(rf"{OF_INPUTS.pattern}|\.(q|k|v|kv|prob|output)_(scale|zero_point)$")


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
        with suppress(PydistError):
            folder = local_path(place) or locate(place, weights=False, revision=revision)
            if file := weights_file(folder, file_names(folder), None):
                self._stored = dict(read_tensors(file))

    def calibration(self, model: ModelSpec, device: torch.device) -> dict[str, Tensor]:
        found = {name: x for name, x in self._stored.items() if CALIBRATED.search(name)}
        if self._needed and not any(map(OF_INPUTS.search, found)):
            raise PydistError(
                f"no trainer has its {some(self._needed)}, and {self._place} does not either"
            )
        return {
            n: x.to(device, copy=True) for n, x in mapped(found).items() if n not in model.shapes
        }

    def compression(
        self, config: Mapping[str, Any], model: ModelSpec, dtype: torch.dtype
    ) -> Compression:
        def is_plain(name: str) -> bool:
            if name in self._stored:
                return self._stored[name].dtype in CASTABLE
            return name.removesuffix(".weight").rpartition(".")[2] in self._plain_leaves

        return Compression(format_of(config), model, dtype, is_plain, self._fused)
