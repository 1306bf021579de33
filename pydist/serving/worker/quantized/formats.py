"""Each format of quantised checkpoints, in the terms of compressed-tensors.

They differ little: that library makes the codes and scales, and a format renames and repacks them.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pydist.core.errors import PydistError

Parts: TypeAlias = dict[str, Tensor]
"""One matrix's tensors, by the ends of their names."""
_Config: TypeAlias = Mapping[str, Any]


def _dotted(parts: Parts, rule: Any) -> Parts:
    return {f".{key}": part for key, part in parts.items()}


class Format(NamedTuple):
    groups: list[tuple[list[str], dict[str, Any]]]
    """The library's targets, each with the rest of its scheme."""
    ignore: list[str]
    stored: Callable[[Parts, Any], Parts] = _dotted
    """From the library's parts, and its rule for the weight."""
    is_stacked: bool = False
    """Whether it quantises stacks of experts, which have their inputs first, and nothing else."""


def _preset(name: str) -> dict[str, Any]:
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    return dict(PRESET_SCHEMES[name])


def _containing(names: Iterable[str] | None) -> list[str]:
    return [f"re:.*{re.escape(name)}" for name in names or ()]


def _integers(bits: int, group: int, *, symmetric: bool = True) -> dict[str, Any]:
    size = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    return {"weights": {"num_bits": bits, "symmetric": symmetric} | size}


def _compressed_tensors(config: _Config) -> Format:
    from compressed_tensors.quantization import QuantizationConfig

    for key in ("sparsity_config", "transform_config"):
        if config.get(key):
            raise PydistError(f"its checkpoint has a {key}, and new weights do not follow that")
    read: Any = QuantizationConfig.model_validate(config)
    usual = None if read.format in ("fakequant", "mixed-precision") else read.format
    schemes = read.config_groups.values()
    groups = [(x.targets, dict(x) | {"format": x.format or usual}) for x in schemes]
    return Format(groups, read.ignore or [])


def _fp8(config: _Config) -> Format:
    """With one scale for each tensor."""
    plain = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
    return Format([(["Linear"], _preset("FP8"))], ["lm_head", *plain])


def _as_awq(parts: Parts, rule: Any) -> Parts:
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    def packed(values: Tensor) -> Any:
        words = values.T.unflatten(1, (-1, 32 // rule.num_bits))
        return pack_to_int32(torch.cat([words[..., ::2], words[..., 1::2]], 2).flatten(1), bits)

    bits, scales, shape = rule.num_bits, parts["weight_scale"], parts["weight_shape"].tolist()
    codes = unpack_from_int32(parts["weight_packed"], bits, torch.Size(shape))
    zeros = unpack_from_int32(parts["weight_zero_point"], bits, scales.shape, packed_dim=0)
    return {".qweight": packed(codes), ".qzeros": packed(zeros), ".scales": scales.T.contiguous()}


def _awq(config: _Config) -> Format:
    if (version := str(config.get("version", "gemm")).lower()) != "gemm":
        raise PydistError(f"its checkpoint is AWQ's {version}, and engines read only gemm")
    bits = config.get("bits") or config["w_bit"]
    scheme = _integers(bits, config.get("group_size") or config["q_group_size"], symmetric=False)
    return Format(
        [(["Linear"], scheme)], _containing(config.get("modules_to_not_convert")), _as_awq
    )


def _as_gptq(zero: int, parts: Parts, rule: Any) -> Parts:
    """Inputs keep their order, which is right whether or not the checkpoint had sorted them."""
    from compressed_tensors.compressors import pack_to_int32

    scales, inputs = parts["weight_scale"].T.contiguous(), int(parts["weight_shape"][1])
    groups = torch.arange(inputs, dtype=torch.int32, device=scales.device)
    return {
        ".qweight": parts["weight_packed"].T.contiguous(),
        ".qzeros": pack_to_int32(torch.full_like(scales, zero, dtype=torch.int8), rule.num_bits),
        ".scales": scales,
        ".g_idx": groups // (inputs // len(scales)),
    }


def _gptq(config: _Config) -> Format:
    """The first of its `dynamic` patterns that fits a layer decides."""
    groups, earlier = [], ""
    for pattern, changes in (*(config.get("dynamic") or {}).items(), ("", {})):
        its, body = {**config, **(changes or {})}, re.sub("^[+-]:", "", pattern)
        if not pattern.startswith("-:"):
            groups.append(([f"re:{earlier}(?:{body})"], _integers(its["bits"], its["group_size"])))
        earlier += f"(?!{body})"
    is_v2 = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    return Format(groups, [], partial(_as_gptq, 0 if is_v2 else -1))


_MODELOPT = {
    "FP8": "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC",
    "FP8_PB_WO": "FP8_BLOCK",
    "MXFP8": "MXFP8",
    "NVFP4": "NVFP4",
    "W4A16_NVFP4": "NVFP4A16",
}


def _as_modelopt(parts: Parts, rule: Any) -> Parts:
    scales = parts["weight_scale"]
    if rule.strategy == "tensor_group":
        whole = 1 / parts["weight_global_scale"].reshape(())
        return {
            ".weight": parts["weight_packed"],
            ".weight_scale": scales,
            ".weight_scale_2": whole,
        }
    shapes = {"tensor": (), "channel": (-1,), "block": (len(scales), 1, -1, 1)}
    if rule.strategy in shapes:
        scales = scales.float().reshape(shapes[rule.strategy])
    return {".weight": parts["weight"], ".weight_scale": scales}


def _modelopt(config: _Config) -> Format:
    config = config.get("quantization") or config
    layers: dict[str, list[str]] = {}
    for name, its in (config.get("quantized_layers") or {"Linear": config}).items():
        if (algorithm := str(its.get("quant_algo")).upper()) not in _MODELOPT:
            raise PydistError(f"its checkpoint is ModelOpt's {algorithm}, {_UNKNOWN}")
        target = rf"re:{re.escape(name)}\." if name.endswith(".experts") else name
        layers.setdefault(algorithm, []).append(target)
    plain = config.get("ignore") or config.get("exclude_modules") or []
    ignore = [*_containing(plain), *(f"re:{fnmatch.translate(each)}" for each in plain)]
    groups = [(names, _preset(_MODELOPT[algorithm])) for algorithm, names in layers.items()]
    return Format(groups, ignore, _as_modelopt)


def _as_gpt_oss(parts: Parts, rule: Any) -> Parts:
    scales = parts["weight_scale"]
    return {"_blocks": parts["weight_packed"].view(*scales.shape, -1), "_scales": scales}


def _gpt_oss(config: _Config) -> Format:
    experts = [r"re:.*\.experts\.(gate_up|down)_proj$"]
    return Format([(experts, _preset("MXFP4A16"))], [], _as_gpt_oss, is_stacked=True)


_FORMATS: dict[str, Callable[[_Config], Format]] = {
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


def method_of(config: _Config) -> str:
    """ModelOpt's older files name none, and engines add a suffix to it."""
    method = str(config.get("quant_method") or "modelopt" * ("quantization" in config)).lower()
    return "modelopt" if method.startswith("modelopt") else method


def format_of(config: _Config) -> Format:
    if (method := method_of(config)) not in _FORMATS:
        raise PydistError(f"its checkpoint is quantised by {method}, {_UNKNOWN}")
    return _FORMATS[method](config)
