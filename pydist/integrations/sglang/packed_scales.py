"""Block FP8 layers whose scales SGLang has packed for DeepGEMM, as it does on Blackwell.

After its first load, SGLang quantises such a weight again with scales that are powers of two. It
keeps only their exponents (the format UE8M0), repeated for each row and packed four to an integer.
It cannot undo that, so its loader no longer takes a checkpoint's scales.

For an update, each layer gets float32 scales of the checkpoint's shape back. Afterwards SGLang's
own step packs them, so the layer ends as a fresh start on the new weights would leave it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydist.core.models.block_fp8 import SCALE_SUFFIX, scales_shape
from pydist.serving.worker.module import restored

_IS_PACKED = "format_ue8m0"
"""SGLang's flag on a parameter of scales. It packs only the scales that lack the flag."""


class _PackedWeight(NamedTuple):
    """One weight of a layer, whose scales are packed."""

    codes: Tensor
    scales: Tensor
    """The parameter, which has the memory of `packed` while the engine serves."""
    packed: Tensor
    plain: Tensor
    """The scales as a checkpoint has them. They are kept, since patches apply to them."""


def _block_of(layer: Any, weight_name: str) -> Any:
    """A weight's block. Experts have smaller ones than the config where tp would cut a block."""
    method = layer.quant_method
    if weight_name == "w2_weight" and method.w2_weight_block_size:
        return method.w2_weight_block_size
    return method.weight_block_size


def _packed_weights(layer: Any) -> list[_PackedWeight]:
    found = []
    for name, codes in layer.named_parameters(recurse=False):
        scales = layer._parameters.get(name + SCALE_SUFFIX)
        if scales is not None and scales.dtype == torch.int32 and codes.dtype.is_floating_point:
            shape = scales_shape(codes.shape, _block_of(layer, name))
            plain = torch.ones(shape, dtype=torch.float32, device=scales.device)
            found.append(_PackedWeight(codes, scales, scales.data, plain))
    return found


class PackedScales:
    """One model's packed scales, if it has any. An update calls `unpack`, writes, and packs."""

    def __init__(self, model: Any) -> None:
        self._layers: dict[Any, list[_PackedWeight]] = {}
        for layer in model.modules():
            if weights := _packed_weights(layer):
                self._layers[layer] = weights

    def unpack(self) -> None:
        """Give each parameter of scales the form that the loader knew. No memory is written."""
        for weights in self._layers.values():
            for weight in weights:
                weight.scales.data = weight.plain
                setattr(weight.scales, _IS_PACKED, False)

    @contextmanager
    def packed(self) -> Iterator[None]:
        """Pack the layers. In the block, SGLang's own step after an update passes them by."""
        for layer, weights in self._layers.items():
            _pack(layer, weights)
        with restored(map(vars, self._layers)):
            for layer in self._layers:
                layer.quant_method = None
            yield


@torch.no_grad()
def _pack(layer: Any, weights: list[_PackedWeight]) -> None:
    """Run SGLang's step on one layer, and move the results to the old addresses.

    The step puts new codes into new memory. Moving them back at once keeps the cost to one layer's
    size, where SGLang's step for the whole model would hold every weight twice.
    """
    own_memory = [(weight.codes, weight.codes.data) for weight in weights]
    own_memory += [(weight.scales, weight.packed) for weight in weights]
    layer.quant_method.process_weights_after_loading(layer)
    for parameter, memory in own_memory:
        memory.copy_(parameter)
        parameter.data = memory
