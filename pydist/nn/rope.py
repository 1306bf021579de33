"""Rotary position tables, and how known modules derive theirs."""

import sys

import torch
from torch import Tensor, nn

from pydist.core.errors import PydistError
from pydist.core.values import as_int


def _inverse_frequencies(dim: int, theta: float, dtype: torch.dtype) -> Tensor:
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=dtype, device="cpu") / dim)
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
    space = 2 * (as_int(head_dim, "head_dim", least=0) // 6)
    dims = (head_dim - 2 * space, space, space)
    return torch.cat([rope_frequencies(max_len, dim) for dim in dims], dim=1)


def recompute(module: nn.Module, name: str, meta: Tensor) -> Tensor | None:
    """The value of a module's rotary tensor, or None if it is not certainly one that we know."""
    if name in ("inv_freq", "original_inv_freq") and meta.ndim == 1:
        return _inv_freq(module, 2 * len(meta))
    if name == "freqs" and meta.is_complex() and meta.ndim == 2:
        # A video transformer: it cuts its input into 3-D patches, or at least has such heads.
        dim, heads = getattr(module, "dim", None), getattr(module, "num_heads", None)
        head_dim = dim // heads if isinstance(dim, int) and isinstance(heads, int) else None
        patch = getattr(module, "patch_size", None)
        if head_dim == 2 * meta.shape[1] or (isinstance(patch, tuple | list) and len(patch) == 3):
            return rope_frequencies_3d(len(meta), 2 * meta.shape[1])
    return None


def _inv_freq(module: nn.Module, dim: int) -> Tensor | None:
    config, kind = getattr(module, "config", None), getattr(module, "rope_type", None)
    if config is not None and isinstance(kind, str):
        # transformers: ask the function that the module's constructor asked.
        known = getattr(
            sys.modules.get("transformers.modeling_rope_utils"), "ROPE_INIT_FUNCTIONS", {}
        )
        function = getattr(module, "rope_init_fn", None) or known.get(kind)
        function = function or getattr(module, f"compute_{kind}_rope_parameters", None)
        value: Tensor | None = function(config)[0] if function else None
        return value
    if getattr(module, "scaling_factor", 1) != 1 or getattr(config, "rope_scaling", None):
        return None
    bases = [getattr(module, key, None) for key in ("base", "theta", "rope_theta")]
    for base in (*bases, getattr(config, "rope_theta", None)):
        if isinstance(base, int | float):
            return _inverse_frequencies(dim, base, torch.float32)
    return None
