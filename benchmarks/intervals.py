"""slice_intervals and set_intervals beside memcpy on the same threads; merging beside numpy."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

import pydist
from benchmarks.measure import check, in_ms, medians, report
from pydist.core.geometry.views import Ints

PACKED_BYTES = 128 << 20


def irregular(run_bytes: int, packed_bytes: int, *, shuffled: bool) -> Ints:
    """Intervals of 2-byte elements. Runs and gaps vary from half to 1.5 times `run_bytes`."""
    rng = np.random.default_rng(0)
    mean = run_bytes // 2
    steps = rng.integers(mean // 2, mean * 3 // 2 + 1, 2 * (packed_bytes // run_bytes))
    pairs: Ints = np.cumsum(steps).reshape(-1, 2)
    return rng.permutation(pairs) if shuffled else pairs


def _indices(pairs: Ints) -> Tensor:
    """The index of every element of the intervals, in order."""
    sizes = pairs[:, 1] - pairs[:, 0]
    shifts = np.repeat(pairs[:, 1] - np.cumsum(sizes), sizes)  # From packed to flat positions.
    return torch.from_numpy(shifts + np.arange(sizes.sum()))


def _memmove(dst: Tensor, src: Tensor) -> None:
    ctypes.memmove(dst.data_ptr(), src.data_ptr(), dst.nbytes)


def _memcpy(pool: ThreadPoolExecutor, src: Tensor, dst: Tensor) -> None:
    """Fill `dst` from the start of `src`, on as many threads as torch uses."""
    threads = torch.get_num_threads()
    list(pool.map(_memmove, dst.chunk(threads), src[: len(dst)].chunk(threads)))


def _copies(pool: ThreadPoolExecutor, run_bytes: int, shuffled: bool, goal: float) -> None:
    pairs = irregular(run_bytes, PACKED_BYTES, shuffled=shuffled)
    index = _indices(pairs)
    table = pydist.IntervalTable(pairs)
    flat = torch.randint(1, 2**15, (int(pairs.max()),), dtype=torch.int16)
    packed = torch.zeros_like(flat[: len(index)])
    plain = flat[: len(index)].clone()
    back = torch.zeros_like(flat)
    given = table if run_bytes < 1024 else pairs
    times = medians(
        {
            "memcpy": lambda: _memcpy(pool, flat, plain),
            "slice": lambda: pydist.slice_intervals(flat, given, out=packed),
            "set": lambda: pydist.set_intervals(packed, back, given),
        },
        repeats=15,
    )
    check(packed.equal(flat[index]) and back[index].equal(packed), "intervals")
    check(back.count_nonzero() == len(index), "the gaps")
    what = f"{run_bytes} B {'shuffled' if shuffled else 'sorted'}, {type(given).__name__}"
    for name in ("slice", "set"):
        report(f"{name}, {what}: share of memcpy", times["memcpy"] / times[name], least=goal)
    print(f"    {in_ms(times)}")


def _numpy_merge(pairs: Ints) -> Ints:
    """Merge in numpy, given every advantage: it neither validates nor drops empty intervals."""
    starts, ends = pairs.T
    breaks = np.flatnonzero(starts[1:] != ends[:-1])
    merged = np.empty((len(breaks) + 1, 2), np.int64)
    merged[0, 0] = starts[0]
    merged[1:, 0] = starts[1:][breaks]
    merged[:-1, 1] = ends[breaks]
    merged[-1, 1] = ends[-1]
    return merged


def _merging() -> None:
    rng = np.random.default_rng(0)
    steps = rng.integers((0, 1), (2, 99), (1_000_000, 2))  # A gap of 0 or 1, then a length.
    pairs = np.cumsum(steps).reshape(-1, 2)
    check(np.array_equal(pydist.merge_intervals(pairs), _numpy_merge(pairs)), "merge")
    contenders = {
        "numpy": lambda: _numpy_merge(pairs),
        "ours": lambda: pydist.merge_intervals(pairs),
    }
    times = medians(contenders, repeats=31)
    report("merge 1M sorted, half touching: times numpy", times["numpy"] / times["ours"], least=2.5)
    print(f"    {in_ms(times)}")


def main() -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for run_bytes in (128, 1024, 8192, 1 << 20):
            sorted_goal, shuffled_goal = (0.5, 0.25) if run_bytes < 1024 else (0.85, 0.6)
            _copies(pool, run_bytes, shuffled=False, goal=sorted_goal)
            _copies(pool, run_bytes, shuffled=True, goal=shuffled_goal)
    _merging()
