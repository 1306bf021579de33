"""Each format of quantised checkpoints, in the terms of compressed-tensors.

They differ little: that library makes the codes and scales, and a format renames and repacks them.
A format is a function from a `quantization_config` to a `QuantizationFormat`, listed in `_FORMATS`.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pydist.core.errors import PydistError

MatrixTensors: TypeAlias = dict[str, Tensor]
"""The codes and scales of one matrix, by the suffixes of their names."""
_QuantizationConfig: TypeAlias = Mapping[str, Any]


def _dotted(parts: MatrixTensors, rule: Any) -> MatrixTensors:
    """The library's own stored form."""
    return {f".{key}": part for key, part in parts.items()}


class QuantizationFormat(NamedTuple):
    """Which layers a checkpoint quantises, by which schemes, and how it stores the result."""

    groups: list[tuple[list[str], dict[str, Any]]]
    """Lists of the library's targets, each with the other settings of its scheme."""
    ignore: list[str]
    """The targets that stay plain."""
    stored: Callable[[MatrixTensors, Any], MatrixTensors] = _dotted
    """Makes the stored tensors from the library's, given its rule for the weight."""
    is_stacked: bool = False
    """Whether it quantises stacks of experts, which have their inputs first, and nothing else."""


def _preset(name: str) -> dict[str, Any]:
    """The settings of one of the library's named schemes."""
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    return dict(PRESET_SCHEMES[name])


def _containing(names: Iterable[str] | None) -> list[str]:
    """Targets for the layers whose paths contain any of these names."""
    return [f"re:.*{re.escape(name)}" for name in names or ()]


def _integers(bits: int, group: int, *, symmetric: bool = True) -> dict[str, Any]:
    """The settings of a scheme of integers. A group of -1 is a whole row."""
    rule: dict[str, Any] = {"num_bits": bits, "symmetric": symmetric}
    if group == -1:
        rule["strategy"] = "channel"
    else:
        rule["strategy"] = "group"
        rule["group_size"] = group
    return {"weights": rule}


def _compressed_tensors(config: _QuantizationConfig) -> QuantizationFormat:
    from compressed_tensors.quantization import QuantizationConfig

    for key in ("sparsity_config", "transform_config"):
        if config.get(key):
            raise PydistError(f"its checkpoint has a {key}, and new weights do not follow that")
    parsed: Any = QuantizationConfig.model_validate(config)
    # These two formats name no compressor, so each scheme's is inferred.
    default_format = None if parsed.format in ("fakequant", "mixed-precision") else parsed.format
    groups = []
    for scheme in parsed.config_groups.values():
        groups.append((scheme.targets, dict(scheme) | {"format": scheme.format or default_format}))
    return QuantizationFormat(groups, parsed.ignore or [])


def _fp8(config: _QuantizationConfig) -> QuantizationFormat:
    """FP8 with one scale for each tensor."""
    plain = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
    return QuantizationFormat([(["Linear"], _preset("FP8"))], ["lm_head", *plain])


def _as_awq(parts: MatrixTensors, rule: Any) -> MatrixTensors:
    """AWQ stores matrices transposed, and packs the even values of each word before the odd."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    bits = rule.num_bits

    def packed(values: Tensor) -> Any:
        words = values.T.unflatten(1, (-1, 32 // bits))
        reordered = torch.cat([words[..., ::2], words[..., 1::2]], 2)
        return pack_to_int32(reordered.flatten(1), bits)

    scales = parts["weight_scale"]
    shape = torch.Size(parts["weight_shape"].tolist())
    codes = unpack_from_int32(parts["weight_packed"], bits, shape)
    zeros = unpack_from_int32(parts["weight_zero_point"], bits, scales.shape, packed_dim=0)
    return {".qweight": packed(codes), ".qzeros": packed(zeros), ".scales": scales.T.contiguous()}


def _awq(config: _QuantizationConfig) -> QuantizationFormat:
    version = str(config.get("version", "gemm")).lower()
    if version != "gemm":
        raise PydistError(f"its checkpoint is AWQ's {version}, and engines read only gemm")
    bits = config.get("bits") or config["w_bit"]
    group_size = config.get("group_size") or config["q_group_size"]
    scheme = _integers(bits, group_size, symmetric=False)
    ignore = _containing(config.get("modules_to_not_convert"))
    return QuantizationFormat([(["Linear"], scheme)], ignore, _as_awq)


def _as_gptq(zero: int, parts: MatrixTensors, rule: Any) -> MatrixTensors:
    """GPTQ's stored form, with `zero` as every zero point.

    Inputs keep their order, which is right whether or not the checkpoint had sorted them.
    """
    from compressed_tensors.compressors import pack_to_int32

    scales = parts["weight_scale"].T.contiguous()
    input_count = int(parts["weight_shape"][1])
    group_size = input_count // len(scales)
    inputs = torch.arange(input_count, dtype=torch.int32, device=scales.device)
    return {
        ".qweight": parts["weight_packed"].T.contiguous(),
        ".qzeros": pack_to_int32(torch.full_like(scales, zero, dtype=torch.int8), rule.num_bits),
        ".scales": scales,
        ".g_idx": inputs // group_size,
    }


def _gptq(config: _QuantizationConfig) -> QuantizationFormat:
    """GPTQ, in which the first of the `dynamic` patterns that fits a layer decides.

    A pattern that begins with "-:" leaves its layers plain. Any other changes their settings.
    """
    dynamic = config.get("dynamic") or {}
    catch_all: tuple[str, dict[str, Any]] = ("", {})
    groups = []
    not_earlier = ""
    for pattern, changes in (*dynamic.items(), catch_all):
        settings = {**config, **(changes or {})}
        regex = re.sub("^[+-]:", "", pattern)
        if not pattern.startswith("-:"):
            scheme = _integers(settings["bits"], settings["group_size"])
            groups.append(([f"re:{not_earlier}(?:{regex})"], scheme))
        not_earlier += f"(?!{regex})"
    # The first version of the format stores one less than each zero point.
    is_v2 = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    return QuantizationFormat(groups, [], partial(_as_gptq, 0 if is_v2 else -1))


_MODELOPT = {
    "FP8": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "FP8_BLOCK",
    "MXFP8": "MXFP8",
    "NVFP4": "NVFP4",
    "W4A16_NVFP4": "NVFP4A16",
}
"""The library's preset for each of ModelOpt's algorithms."""


def _as_modelopt(parts: MatrixTensors, rule: Any) -> MatrixTensors:
    """ModelOpt stores the inverse of a global scale, and has its own shapes of scales."""
    scales = parts["weight_scale"]
    if rule.strategy == "tensor_group":
        global_scale = 1 / parts["weight_global_scale"].reshape(())
        return {
            ".weight": parts["weight_packed"],
            ".weight_scale": scales,
            ".weight_scale_2": global_scale,
        }
    shapes = {"tensor": (), "channel": (-1,), "block": (len(scales), 1, -1, 1)}
    if rule.strategy in shapes:
        scales = scales.float().reshape(shapes[rule.strategy])
    return {".weight": parts["weight"], ".weight_scale": scales}


def _modelopt(config: _QuantizationConfig) -> QuantizationFormat:
    config = config.get("quantization") or config
    layers: dict[str, list[str]] = {}
    settings_by_layer = config.get("quantized_layers") or {"Linear": config}
    for name, settings in settings_by_layer.items():
        algorithm = str(settings.get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            raise PydistError(f"its checkpoint is ModelOpt's {algorithm}, {_UNKNOWN}")
        target = rf"re:{re.escape(name)}\." if name.endswith(".experts") else name
        layers.setdefault(algorithm, []).append(target)
    plain = config.get("ignore") or config.get("exclude_modules") or []
    # An entry may be a part of a path, or a shell-style pattern.
    ignore = _containing(plain) + [f"re:{fnmatch.translate(pattern)}" for pattern in plain]
    groups = [(names, _preset(_MODELOPT[algorithm])) for algorithm, names in layers.items()]
    return QuantizationFormat(groups, ignore, _as_modelopt)


def _as_gpt_oss(parts: MatrixTensors, rule: Any) -> MatrixTensors:
    scales = parts["weight_scale"]
    return {"_blocks": parts["weight_packed"].view(*scales.shape, -1), "_scales": scales}


def _gpt_oss(config: _QuantizationConfig) -> QuantizationFormat:
    """gpt-oss's MXFP4, in which only the stacks of experts are quantised."""
    experts = [r"re:.*\.experts\.(gate_up|down)_proj$"]
    return QuantizationFormat([(experts, _preset("MXFP4A16"))], [], _as_gpt_oss, is_stacked=True)


_FORMATS: dict[str, Callable[[_QuantizationConfig], QuantizationFormat]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gpt_oss_mxfp4": _gpt_oss,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
}
_UNKNOWN = (
    "which pydist cannot write; serve a compressed-tensors checkpoint, or the plain one with "
    "--quantization"
)


def method_of(config: _QuantizationConfig) -> str:
    """The name of the method in a `quantization_config`."""
    # ModelOpt's older files name none, and engines add a suffix to its name.
    default = "modelopt" if "quantization" in config else ""
    method = str(config.get("quant_method") or default).lower()
    return "modelopt" if method.startswith("modelopt") else method


def format_of(config: _QuantizationConfig) -> QuantizationFormat:
    """The format that a `quantization_config` describes. One that is unknown is refused."""
    method = method_of(config)
    if method not in _FORMATS:
        raise PydistError(f"its checkpoint is quantised by {method}, {_UNKNOWN}")
    return _FORMATS[method](config)
