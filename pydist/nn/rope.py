"""Rotary position tables, and how to recompute those of the modules that pydist knows."""

import sys

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError
from pydist.core.values import as_int
from pydist.integrations.transformers.compat import ROPE_FUNCTIONS, TRANSFORMERS


def _inverse_frequencies(dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    exponents = torch.arange(0, dim, 2, dtype=dtype, device="cpu") / dim
    frequencies: Tensor = 1.0 / theta**exponents
    return frequencies


def rope_frequencies(max_len: int, dim: int, theta: float = 10000.0) -> Tensor:
    """`exp(i * pos * theta ** (-2k / dim))` as complex128, with shape (max_len, dim / 2).

    Args:
        max_len: The number of positions.
        dim: The size of what is rotated.
        theta: The base.

    Raises:
        PydistError: `dim` is odd, or `theta` is not positive.

    Example:
        >>> pydist.nn.rope_frequencies(16, 8).shape
        torch.Size([16, 4])
    """
    if as_int(dim, "dim", least=0) % 2 or not theta > 0:
        raise PydistError(f"a rotary table needs an even dim and theta > 0, not {dim} and {theta}")
    positions = torch.arange(as_int(max_len, "max_len", least=0), dtype=torch.float64, device="cpu")
    angles = torch.outer(positions, _inverse_frequencies(dim, theta, torch.float64))
    return torch.polar(torch.ones_like(angles), angles)


def rope_frequencies_3d(max_len: int, head_dim: int) -> Tensor:
    """Tables for time, height and width, side by side, with shape (max_len, head_dim / 2).

    Args:
        max_len: The number of positions.
        head_dim: Height and width get `2 * (head_dim // 6)` of it each, and time the rest.

    Raises:
        PydistError: `head_dim` is odd.

    Example:
        >>> pydist.nn.rope_frequencies_3d(16, 12).shape
        torch.Size([16, 6])
    """
    spatial_dim = 2 * (as_int(head_dim, "head_dim", least=0) // 6)
    dims = (head_dim - 2 * spatial_dim, spatial_dim, spatial_dim)
    return torch.cat([rope_frequencies(max_len, dim) for dim in dims], dim=1)


def recompute(module: nn.Module, name: str, meta: Tensor) -> Tensor | None:
    """The value for a module's tensor `name`, which is now `meta`, if it is a known rotary table.

    It gives None unless it is certain.
    """
    if name in ("inv_freq", "original_inv_freq") and meta.ndim == 1:
        return _inv_freq(module, 2 * len(meta))
    if name == "freqs" and meta.is_complex() and meta.ndim == 2:
        head_dim = 2 * meta.shape[1]
        if _is_video_transformer(module, head_dim):
            return rope_frequencies_3d(len(meta), head_dim)
    return None


def _is_video_transformer(module: nn.Module, head_dim: int) -> bool:
    """Whether a module cuts its input into 3-D patches, or at least has heads of this size."""
    width = getattr(module, "dim", None)
    heads = getattr(module, "num_heads", None)
    if isinstance(width, int) and isinstance(heads, int) and width // heads == head_dim:
        return True
    patch_size = getattr(module, "patch_size", None)
    return isinstance(patch_size, tuple | list) and len(patch_size) == 3


def _inv_freq(module: nn.Module, dim: int) -> Tensor | None:
    """A rotary embedding's inverse frequencies, or None if they cannot be told."""
    config = getattr(module, "config", None)
    rope_type = getattr(module, "rope_type", None)
    if config is not None and isinstance(rope_type, str):
        return _inv_freq_by_transformers(module, config, rope_type)

    is_scaled = getattr(module, "scaling_factor", 1) != 1 or getattr(config, "rope_scaling", None)
    if is_scaled:
        return None
    bases = [getattr(module, attribute, None) for attribute in ("base", "theta", "rope_theta")]
    bases.append(getattr(config, "rope_theta", None))
    for base in bases:
        if isinstance(base, int | float):
            return _inverse_frequencies(dim, base, torch.float32)
    return None


def _inv_freq_by_transformers(module: nn.Module, config: object, rope_type: str) -> Tensor | None:
    """Call the function that the module's constructor called, wherever its version keeps that."""
    function = getattr(module, "rope_init_fn", None)
    if not function and "transformers" in sys.modules:
        function = TRANSFORMERS.get(ROPE_FUNCTIONS).get(rope_type)
    if not function:
        function = getattr(module, f"compute_{rope_type}_rope_parameters", None)
    if not function:
        return None
    inv_freq: Tensor = function(config)[0]
    return inv_freq
