"""Whole weights as a quantised checkpoint stores them. compressed-tensors does the arithmetic."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.models.families.roles import FUSED_MODULES
from pydist.core.models.spec import ModelSpec, listed_model
from pydist.serving.worker.quantized.formats import Format, Parts


def _by_scale(weight: Tensor, rule: Any) -> Tensor:
    """In the shape of the scales, and then the values that share one."""
    from compressed_tensors.quantization.utils import maybe_pad_tensor_for_block_quant

    if rule.strategy == "tensor":
        return weight.reshape(1, -1)
    if rule.strategy == "block":
        rows, columns = rule.block_structure
        padded: Tensor = maybe_pad_tensor_for_block_quant(weight, rule.block_structure)
        return padded.reshape(len(padded) // rows, rows, -1, columns).movedim(1, 2).flatten(2)
    size = weight.shape[1] if rule.strategy == "channel" else rule.group_size
    return weight.reshape(len(weight), -1, size)


def _compressed(weight: Tensor, scheme: Any, fused: Iterable[Tensor]) -> Parts:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rule, parts = scheme.weights, {"weight": weight}
    if rule.strategy == "tensor_group":
        ends = torch.stack([end for each in fused for end in each.aminmax()])
        parts["weight_global_scale"] = generate_gparam(*ends.aminmax())
    low, high = _by_scale(weight, rule).aminmax(dim=-1)
    scale, zero = calculate_qparams(low, high, rule, parts.get("weight_global_scale"))
    parts |= {"weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(parts, scheme))


class Compression:
    def __init__(
        self,
        form: Format,
        model: ModelSpec,
        dtype: torch.dtype,
        is_plain: Callable[[str], bool],
        fused: Iterable[Collection[str]],
    ) -> None:
        """`is_plain` knows more tensors that are not quantised than the format does. `fused` has
        the last names of the modules that the engine joins."""
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import QuantizationScheme

        self._format, self._dtype, self._is_plain = form, dtype, is_plain
        self._schemes: dict[str, Any] = {}
        for targets, values in form.groups:
            scheme: Any = QuantizationScheme(**values | {"targets": targets})
            stated = scheme.format or (scheme.weights and infer_module_format(nn.Linear, scheme))
            scheme.format = getattr(stated, "value", stated)
            self._schemes |= dict.fromkeys(targets, scheme)
        self._targets = self._targets_in(model)
        self._sets: dict[str, list[str]] = {name: [name] for name in self._targets}
        """Weights that share a global scale, and so wait for each other."""
        for name, target in self._targets.items():
            parent, _, leaf = name.removesuffix(".weight").rpartition(".")
            leaves = next((each for each in (*FUSED_MODULES, *fused) if leaf in each), [leaf])
            if self._schemes[target].weights.strategy == "tensor_group":
                names = (f"{parent}.{each}.weight" for each in leaves)
                self._sets[name] = [each for each in names if each in self._targets]
        self._waiting: dict[str, Tensor] = {}
        self._parts = cache(self._find_parts)
        self.stored = lru_cache(2)(self._stored)

    def _targets_in(self, model: ModelSpec) -> dict[str, str]:
        from compressed_tensors.utils.match import match_targets

        linear, found = nn.Linear(1, 1, device="meta"), {}
        for name, shape in model.shapes.items():
            path = name.removesuffix(".weight")
            is_matrix = len(shape) == 2 and path != name
            if not (len(shape) == 3 if self._format.is_stacked else is_matrix):
                continue
            if not (self._is_plain(name) or match_targets(path, linear, self._format.ignore)):
                targets = match_targets(path, linear, self._schemes)
                if targets and self._schemes[targets[0]].weights:
                    found[name] = targets[0]
        return found

    def _made(self, weight: Tensor, target: str, fused: Iterable[Tensor]) -> Parts:
        if weight.ndim == 3:
            each = [self._made(matrix.T.contiguous(), target, ()) for matrix in weight]
            return {end: torch.stack([parts[end] for parts in each]) for end in each[0]}
        scheme = self._schemes[target]
        return self._format.stored(_compressed(weight, scheme, fused), scheme.weights)

    def _find_parts(self, shape: tuple[int, ...], target: str) -> Headers:
        stack, matrix = shape[:-2], shape[-2:]
        ones = torch.ones(matrix[::-1] if stack else matrix, dtype=self._dtype)
        made = self._made(ones, target, [ones])
        return {end: ((*stack, *x.shape), dtype_name(x.dtype)) for end, x in made.items()}

    def _stored(self, model: ModelSpec) -> ModelSpec:
        tensors, targets = dict[str, tuple[tuple[int, ...], str]](), self._targets_in(model)
        for name, shape in model.shapes.items():
            if name in targets:
                path, parts = name.removesuffix(".weight"), self._parts(shape, targets[name])
                tensors |= {path + end: its for end, its in parts.items()}
            else:
                tensors[name] = (shape, model.dtype_of(name))
        return listed_model(tensors, {a: b for a, b in model.tied.items() if b in tensors})

    def compress(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A weight whose set is not whole yet comes out of a later call."""
        done = {}
        for name, tensor in tensors.items():
            if name not in self._targets:
                done[name] = tensor
                continue
            self._waiting[name] = tensor.to(self._dtype)
            if self._waiting.keys() >= set(names := self._sets[name]):
                weights = {each: self._waiting.pop(each) for each in names}
                for each, weight in weights.items():
                    made = self._made(weight, self._targets[each], weights.values())
                    done |= {each.removesuffix(".weight") + end: x for end, x in made.items()}
        return done

    def forget(self) -> None:
        """Drop what a failed update has left."""
        self._waiting.clear()
