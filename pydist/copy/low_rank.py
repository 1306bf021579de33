"""A copy that adds a product of two thin matrices on the way, as merging a LoRA does."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pydist import _native
from pydist.copy.launchers import FORMATS
from pydist.copy.memory import as_array
from pydist.core.dtypes import dtype_name


class LowRankUpdate(NamedTuple):
    """`new = old + left @ right`, for a matrix or a stack of them, on one device.

    The factors are stacks, in float32 or wider. The sum is made in their dtype, and rounded once.
    """

    old: Tensor
    new: Tensor
    """It is contiguous, and not empty."""
    left: Tensor
    right: Tensor


def add_products(updates: Iterable[LowRankUpdate], scratch_bytes: int) -> None:
    """Carry out the updates. Temporaries take at most `scratch_bytes`, or one row."""
    native_updates = defaultdict(list)
    for update in updates:
        old, new, left, right = update
        dtype = dtype_name(old.dtype)
        if old.is_cpu and old.is_contiguous() and dtype in FORMATS:
            factors = left.contiguous().numpy(), right.contiguous().numpy()
            native_updates[dtype].append((as_array(old), as_array(new), *factors))
        else:
            _add_in_torch(update, scratch_bytes)
    for dtype, arrays in native_updates.items():
        _native.add_products(arrays, dtype, torch.get_num_threads())


def _add_in_torch(update: LowRankUpdate, scratch_bytes: int) -> None:
    left, right = update.left, update.right
    matrices, rows, _ = left.shape
    columns = right.shape[2]
    old = update.old.view(matrices, rows, columns)
    new = update.new.view(matrices, rows, columns)

    # A chunk is several whole matrices where they fit, so that experts need few launches.
    chunk_rows = max(scratch_bytes // (columns * left.itemsize), 1)
    chunk_matrices = max(chunk_rows // rows, 1)
    for first_matrix in range(0, matrices, chunk_matrices):
        stack = slice(first_matrix, first_matrix + chunk_matrices)
        for first_row in range(0, rows, chunk_rows):
            chunk = stack, slice(first_row, first_row + chunk_rows)
            new[chunk] = old[chunk].to(left.dtype, copy=True).baddbmm_(left[chunk], right[stack])
