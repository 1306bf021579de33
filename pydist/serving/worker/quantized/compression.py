"""Turns whole plain weights into the tensors that a quantised checkpoint stores.

The library compressed-tensors does the arithmetic. In its terms, a *target* is a pattern of layers,
a *scheme* says how a target is quantised, and a *rule* is the part of a scheme that is for weights.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.models.families.roles import FUSED_MODULES
from pydist.core.models.spec import ModelSpec, listed_model
from pydist.serving.worker.quantized.formats import MatrixTensors, QuantizationFormat


def _by_scale(weight: Tensor, rule: Any) -> Tensor:
    """A matrix in the shape of its scales, with one more dim for the values that share a scale."""
    from compressed_tensors.quantization.utils import maybe_pad_tensor_for_block_quant

    if rule.strategy == "tensor":
        return weight.reshape(1, -1)
    if rule.strategy == "block":
        rows, columns = rule.block_structure
        padded: Tensor = maybe_pad_tensor_for_block_quant(weight, rule.block_structure)
        return padded.reshape(len(padded) // rows, rows, -1, columns).movedim(1, 2).flatten(2)
    size = weight.shape[1] if rule.strategy == "channel" else rule.group_size
    return weight.reshape(len(weight), -1, size)


def _quantize_matrix(weight: Tensor, scheme: Any, fused: Iterable[Tensor]) -> MatrixTensors:
    """A matrix's codes and scales. It shares its global scale, if any, with the `fused` ones."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rule = scheme.weights
    tensors = {"weight": weight}
    if rule.strategy == "tensor_group":
        extremes = torch.stack([extreme for matrix in fused for extreme in matrix.aminmax()])
        tensors["weight_global_scale"] = generate_gparam(*extremes.aminmax())
    low, high = _by_scale(weight, rule).aminmax(dim=-1)
    scale, zero_point = calculate_qparams(low, high, rule, tensors.get("weight_global_scale"))
    tensors["weight_scale"] = scale.to(weight.dtype)
    tensors["weight_zero_point"] = zero_point
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return dict(compressor.compress(tensors, scheme))


def _schemes_by_target(form: QuantizationFormat) -> dict[str, Any]:
    """The library's scheme for each target, with the name of its compressor filled in."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme

    schemes: dict[str, Any] = {}
    for targets, settings in form.groups:
        scheme: Any = QuantizationScheme(**settings | {"targets": targets})
        compressor = scheme.format
        if not compressor:
            compressor = infer_module_format(nn.Linear, scheme) if scheme.weights else None
        # The name may come as a string or as a member of an enum.
        scheme.format = getattr(compressor, "value", compressor)
        schemes |= dict.fromkeys(targets, scheme)
    return schemes


class Compression:
    """Quantises one model's tensors, as they arrive in batches.

    Args:
        form: The format of the engine's checkpoint.
        model: The trainer's tensors.
        dtype: The dtype in which the engine computes.
        is_plain: Tells the tensors that are not quantised, though the format's targets match them.
        fused: Each set of layers that the engine joins, by the last parts of their names.

    Attributes:
        stored: Gives the tensors that a checkpoint in this format would store for a model.
    """

    def __init__(
        self,
        form: QuantizationFormat,
        model: ModelSpec,
        dtype: torch.dtype,
        is_plain: Callable[[str], bool],
        fused: Iterable[Collection[str]],
    ) -> None:
        self._format = form
        self._dtype = dtype
        self._is_plain = is_plain
        self._schemes = _schemes_by_target(form)
        self._targets = self._targets_in(model)
        fused_leaves = (*FUSED_MODULES, *fused)
        self._scale_sharers = {name: self._sharers_of(name, fused_leaves) for name in self._targets}
        self._waiting: dict[str, Tensor] = {}
        """The weights that wait for others with which they share a global scale."""
        self._headers_of = cache(self._find_headers)
        self.stored = lru_cache(2)(self._stored)

    def _targets_in(self, model: ModelSpec) -> dict[str, str]:
        """The first target that matches each of a model's tensors, for those that are quantised."""
        from compressed_tensors.utils.match import match_targets

        # A target may name a class, and only linear layers are quantised.
        linear = nn.Linear(1, 1, device="meta")
        first_targets = {}
        for name, shape in model.shapes.items():
            path = name.removesuffix(".weight")
            if self._format.is_stacked:
                can_be_quantized = len(shape) == 3
            else:
                can_be_quantized = len(shape) == 2 and name.endswith(".weight")
            if not can_be_quantized:
                continue
            if self._is_plain(name) or match_targets(path, linear, self._format.ignore):
                continue
            targets = match_targets(path, linear, self._schemes)
            if targets and self._schemes[targets[0]].weights:
                first_targets[name] = targets[0]
        return first_targets

    def _sharers_of(self, name: str, fused_leaves: Iterable[Collection[str]]) -> list[str]:
        """The weights that share a global scale with this one, which is among them."""
        if self._schemes[self._targets[name]].weights.strategy != "tensor_group":
            return [name]
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        siblings = next((leaves for leaves in fused_leaves if leaf in leaves), [leaf])
        names = (f"{parent}.{sibling}.weight" for sibling in siblings)
        return [sharer for sharer in names if sharer in self._targets]

    def _quantize(self, weight: Tensor, target: str, fused: Iterable[Tensor]) -> MatrixTensors:
        """The stored tensors of a matrix, or of a stack of experts."""
        if weight.ndim == 3:
            experts = [self._quantize(matrix.T.contiguous(), target, ()) for matrix in weight]
            stacked = {}
            for suffix in experts[0]:
                stacked[suffix] = torch.stack([expert[suffix] for expert in experts])
            return stacked
        scheme = self._schemes[target]
        return self._format.stored(_quantize_matrix(weight, scheme, fused), scheme.weights)

    def _find_headers(self, shape: tuple[int, ...], target: str) -> Headers:
        """The shapes and dtypes that are stored for a weight, found by quantising one matrix."""
        stack_shape = shape[:-2]
        matrix_shape = shape[-2:]
        ones = torch.ones(matrix_shape[::-1] if stack_shape else matrix_shape, dtype=self._dtype)
        return {
            suffix: ((*stack_shape, *tensor.shape), dtype_name(tensor.dtype))
            for suffix, tensor in self._quantize(ones, target, [ones]).items()
        }

    def _stored(self, model: ModelSpec) -> ModelSpec:
        targets = self._targets_in(model)
        headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for name, shape in model.shapes.items():
            if name not in targets:
                headers[name] = (shape, model.dtype_of(name))
                continue
            for suffix, header in self._headers_of(shape, targets[name]).items():
                headers[name.removesuffix(".weight") + suffix] = header
        tied = {alias: name for alias, name in model.tied.items() if name in headers}
        return listed_model(headers, tied)

    def compress(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A batch in its stored form. A weight that must wait for others comes in a later batch."""
        stored = {}
        for name, tensor in tensors.items():
            if name not in self._targets:
                stored[name] = tensor
                continue
            self._waiting[name] = tensor.to(self._dtype)
            sharers = self._scale_sharers[name]
            if not self._waiting.keys() >= set(sharers):
                continue
            weights = {sharer: self._waiting.pop(sharer) for sharer in sharers}
            for sharer, weight in weights.items():
                quantized = self._quantize(weight, self._targets[sharer], weights.values())
                for suffix, part in quantized.items():
                    stored[sharer.removesuffix(".weight") + suffix] = part
        return stored

    def forget(self) -> None:
        """Drop the weights that a failed update has left waiting."""
        self._waiting.clear()
