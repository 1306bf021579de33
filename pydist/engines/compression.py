"""Whole weights as a quantised checkpoint stores them. compressed-tensors does the arithmetic."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pydist.core.dtypes import dtype_name
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.unsharded import Headers
from pydist.core.models.families.roles import FUSED_MODULES
from pydist.core.models.spec import ModelSpec, listed_model


def _library_config(config: Mapping[str, Any]) -> Any:
    from compressed_tensors.quantization import QuantizationConfig

    if (method := config.get("quant_method")) == "fp8":  # One scale for each tensor.
        plain = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
        return QuantizationConfig(config_groups={"FP8": ["Linear"]}, ignore=["lm_head", *plain])
    if method != "compressed-tensors":
        raise PydistError(
            f"its checkpoint is quantised by {method}, which pydist cannot write; serve a "
            "compressed-tensors checkpoint, or the plain one with --quantization"
        )
    for key in ("sparsity_config", "transform_config"):
        if config.get(key):
            raise PydistError(f"its checkpoint has a {key}, and new weights do not follow that")
    return QuantizationConfig.model_validate(config)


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


def _compressed(weight: Tensor, scheme: Any, fused: Iterable[Tensor]) -> dict[str, Tensor]:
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
        config: Mapping[str, Any],
        model: ModelSpec,
        dtype: torch.dtype,
        plain: Collection[str],
        fused: Iterable[Collection[str]],
    ) -> None:
        """`plain` and `fused` have the last names of modules that are never quantised, and of
        those that the engine joins."""
        from compressed_tensors.compressors.format import infer_module_format

        self._config, self._dtype, self._plain = _library_config(config), dtype, plain
        self._schemes: dict[str, Any] = {}
        for scheme in self._config.config_groups.values():
            stated = scheme.format or self._config.format
            if stated in ("fakequant", "mixed-precision") and scheme.weights:
                stated = infer_module_format(nn.Linear, scheme)
            scheme.format = getattr(stated, "value", stated)
            self._schemes |= dict.fromkeys(scheme.targets, scheme)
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

    def _targets_in(self, model: ModelSpec) -> dict[str, str]:
        from compressed_tensors.utils.match import match_targets

        linear, found = nn.Linear(1, 1, device="meta"), {}
        for name, shape in model.shapes.items():
            path, _, key = name.rpartition(".")
            if key != "weight" or len(shape) != 2 or path.rpartition(".")[2] in self._plain:
                continue
            if not match_targets(path, linear, self._config.ignore):
                targets = match_targets(path, linear, self._schemes)
                if targets and self._schemes[targets[0]].weights:
                    found[name] = targets[0]
        return found

    def _find_parts(self, shape: tuple[int, ...], target: str) -> Headers:
        ones = torch.ones(shape, dtype=self._dtype)
        made = _compressed(ones, self._schemes[target], [ones])
        return {key: (tuple(x.shape), dtype_name(x.dtype)) for key, x in made.items()}

    def stored(self, model: ModelSpec) -> ModelSpec:
        tensors, targets = dict[str, tuple[tuple[int, ...], str]](), self._targets_in(model)
        for name, shape in model.shapes.items():
            if name in targets:
                path, parts = name.removesuffix("weight"), self._parts(shape, targets[name])
                tensors |= {path + key: its for key, its in parts.items()}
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
                    made = _compressed(weight, self._schemes[self._targets[each]], weights.values())
                    done |= {each.removesuffix("weight") + key: x for key, x in made.items()}
        return done

    def forget(self) -> None:
        """Drop what a failed update has left."""
        self._waiting.clear()
