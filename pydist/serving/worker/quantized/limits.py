"""Works out, from an engine's checkpoint, how far weights may move before its scales do not fit.

`protocol/calibration.py` says what a limit is for. Limits are made for each *block*, which is one
numbered layer of the model, and go by the usual names of a block's weights.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from pydist.checkpoint.formats.stored import StoredTensor
from pydist.checkpoint.readers.mapping import map_tensors
from pydist.core.dtypes import CASTABLE
from pydist.core.models.spec import ModelSpec
from pydist.serving.protocol.calibration import MagnitudeFactor, ScaleLimit
from pydist.serving.protocol.unused import block_of

_NORM_RATIO = 1.5
"""How far a norm may move. It is stored exactly, and multiplies the next input directly."""
_MATRIX_RATIO = 2.0
"""How far a matrix may move. Only scales tell its magnitude, which says less about its output."""

_FP8_LARGEST = 448.0
_NVFP4_LARGEST = 6 * _FP8_LARGEST

_NORM = re.compile(r"(norm|(^|\.)ln)[^.]*\.weight$")
_ATTENTION_NORM = re.compile(r"\.(input_layernorm|ln_1|attention_norm|attn_norm|ln_attn)\.weight$")
_KEY_NORM = re.compile(r"\.(k_norm|k_layernorm|key_layernorm|kv_a_layernorm)\.weight$")
_MAKES_KEYS = re.compile(r"\.(k_proj|wk)\.weight$")
_MAKES_VALUES = re.compile(r"\.(v_proj|wv|qkv_proj|query_key_value|c_attn|W_pack)\.weight$")
_FEEDS_NO_MATRIX = re.compile(
    r"\.(q_proj|k_proj|q_[ab]_proj|o_proj|out_proj|down_proj|w2|fc2|c_proj|gate|router)\.weight$"
)
"""The matrices whose outputs pass through a softmax or a norm, which forgets their size."""


class CalibratedWeights:
    """The weights on which a checkpoint's scales were calibrated, as far as the trainer has them.

    Args:
        stored: The checkpoint's tensors.
        model: The trainer's tensors.
        norm_offset: What the engine's norms add to their weights.
    """

    def __init__(
        self, stored: Mapping[str, StoredTensor], model: ModelSpec, norm_offset: float
    ) -> None:
        self._stored = stored
        self._model = model
        self._norm_offset = norm_offset
        self._tensors = map_tensors(stored)
        self._blocks: dict[str, list[str]] = {}
        for name in model.shapes:
            if name.endswith(".weight") and model.dtype_of(name) in CASTABLE:
                self._blocks.setdefault(block_of(name), []).append(name)

    def limits_for_inputs(self, scales: Iterable[str]) -> Iterator[ScaleLimit]:
        """The limits that static scales of matrices' inputs call for."""
        by_block: dict[str, list[str]] = {}
        for scale in scales:
            by_block.setdefault(block_of(scale), []).append(scale)

        for block, block_scales in by_block.items():
            # Weights outside any block, such as the embedding, are no one scale's source.
            names = self._blocks.get(block, []) if block else []
            first_scale = block_scales[0]
            for norm in self._factors(filter(_NORM.search, names)):
                yield ScaleLimit(first_scale, (norm,), 1 / _NORM_RATIO, _NORM_RATIO)

            matrices = [name for name in names if len(self._model.shapes[name]) > 1]
            feeding = [name for name in matrices if not _FEEDS_NO_MATRIX.search(name)]
            for matrix in self._factors(feeding):
                yield ScaleLimit(first_scale, (matrix,), most=_MATRIX_RATIO)

            # Smoothing divides an input's outliers, and multiplies the columns that read them. The
            # outliers need not show in what makes the input, but the large columns do.
            scale_of = {f"{scale.rpartition('.')[0]}.weight": scale for scale in block_scales}
            reading = self._factors(name for name in matrices if name in scale_of)
            for matrix in _joined_where_fused(reading):
                yield ScaleLimit(scale_of[matrix.names[0]], (matrix,), least=1 / _MATRIX_RATIO)

    def limits_for_cache(self, scales: Iterable[str] | None) -> Iterator[ScaleLimit]:
        """The limits that static scales of the KV cache call for. None stands for every block's."""
        if scales is None:
            scale_of = dict.fromkeys(self._blocks, "the KV cache's scales")
        else:
            scale_of = {block_of(scale): scale for scale in scales}

        for block, scale in scale_of.items():
            names = self._blocks.get(block, [])
            key_norms = self._factors(filter(_KEY_NORM.search, names))
            for norm in key_norms:
                yield ScaleLimit(scale, (norm,), most=_MATRIX_RATIO)

            # Smoothing leaves keys and values as they were, and so it does this product.
            input_norms = self._factors(filter(_ATTENTION_NORM.search, names))
            projections = list(filter(_MAKES_VALUES.search, names))
            if not key_norms:
                projections += filter(_MAKES_KEYS.search, names)
            for matrix in self._factors(projections):
                yield ScaleLimit(scale, (matrix, *input_norms), most=_MATRIX_RATIO)

    def _factors(self, names: Iterable[str]) -> list[MagnitudeFactor]:
        """A factor for each weight whose magnitude is known. A layer's experts share theirs."""
        kinds: dict[str, dict[str, float]] = {}
        for name in names:
            magnitude = self._magnitude(name)
            if magnitude is not None and math.isfinite(magnitude):
                kind = re.sub(r"experts\.\d+\.", "experts.", name)
                kinds.setdefault(kind, {})[name] = magnitude

        factors = []
        for kind, magnitudes in kinds.items():
            offset = self._norm_offset if _NORM.search(kind) else 0.0
            largest = max(magnitudes.values())
            if largest + offset > 0:
                factors.append(MagnitudeFactor(tuple(magnitudes), largest, offset))
        return factors

    def _magnitude(self, name: str) -> float | None:
        """A weight's largest magnitude. A quantised one's scales tell it, so no code is read."""
        path = name.removesuffix("weight")
        tensors = self._tensors
        if name in self._stored and self._stored[name].dtype in CASTABLE:
            return _largest(tensors[name])
        if f"{path}weight_global_scale" in tensors:
            return _NVFP4_LARGEST / _largest(tensors[f"{path}weight_global_scale"])
        if f"{path}weight_scale_2" in tensors:
            return _NVFP4_LARGEST * _largest(tensors[f"{path}weight_scale_2"])

        codes = _first(tensors, path, ("weight", "weight_packed", "qweight"))
        scales = _first(tensors, path, ("weight_scale", "weight_scale_inv", "scales"))
        if codes is None or scales is None:
            return None
        scale = _largest(scales)
        if scales.dtype == torch.uint8:
            # Such a scale is an exponent, with float32's bias.
            scale = 2.0 ** (scale - 127)
        if codes.dtype == torch.float8_e4m3fn:
            return _FP8_LARGEST * scale
        if codes.dtype in (torch.int8, torch.int32):
            bits = round(8 * codes.nbytes / math.prod(self._model.shapes[name]))
            return 2.0 ** (bits - 1) * scale
        return None


def _first(tensors: Mapping[str, Tensor], path: str, ends: Iterable[str]) -> Tensor | None:
    """The first tensor that exists of those whose names are `path` and one of `ends`."""
    return next((tensors[path + end] for end in ends if path + end in tensors), None)


def _largest(tensor: Tensor) -> float:
    return tensor.float().abs().amax().item()


def _joined_where_fused(factors: Iterable[MagnitudeFactor]) -> list[MagnitudeFactor]:
    """Join the factors of one block that have equal magnitudes.

    Matrices that an engine fuses may share a scale, which only the largest of them reaches.
    """
    names: dict[tuple[str, float], list[str]] = {}
    for factor in factors:
        names.setdefault((block_of(factor.names[0]), factor.calibrated), []).extend(factor.names)
    return [MagnitudeFactor(tuple(joined), calibrated) for (_, calibrated), joined in names.items()]
