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
    rng, mean = np.random.default_rng(0), run_bytes // 2
    steps = rng.integers(mean // 2, mean * 3 // 2 + 1, 2 * (packed_bytes // run_bytes))
    pairs: Ints = np.cumsum(steps).reshape(-1, 2)
    return rng.permutation(pairs) if shuffled else pairs


def indices(pairs: Ints) -> Tensor:
    sizes = pairs[:, 1] - pairs[:, 0]
    return torch.from_numpy(
        np.repeat(pairs[:, 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
    )


def _memcpy(pool: ThreadPoolExecutor, src: Tensor, dst: Tensor) -> None:
    threads = torch.get_num_threads()
    shares = zip(dst.chunk(threads), src[: len(dst)].chunk(threads), strict=True)
    list(pool.map(lambda s: ctypes.memmove(s[0].data_ptr(), s[1].data_ptr(), s[0].nbytes), shares))


def _copies(pool: ThreadPoolExecutor, run_bytes: int, shuffled: bool, goal: float) -> None:
    pairs = irregular(run_bytes, PACKED_BYTES, shuffled=shuffled)
    index, table = indices(pairs), pydist.IntervalTable(pairs)
    flat = torch.randint(1, 2**15, (int(pairs.max()),), dtype=torch.int16)
    packed, plain, back = torch.zeros_like(flat[: len(index)]), flat[: len(index)].clone(), 0 * flat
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
    """Given every advantage: it neither validates nor drops empty intervals."""
    starts, ends = pairs[:, 0], pairs[:, 1]
    breaks = np.flatnonzero(starts[1:] != ends[:-1])
    merged = np.empty((len(breaks) + 1, 2), np.int64)
    merged[0, 0], merged[-1, 1] = starts[0], ends[-1]
    merged[1:, 0], merged[:-1, 1] = starts[1:][breaks], ends[breaks]
    return merged


def _merging() -> None:
    rng = np.random.default_rng(0)
    steps = rng.integers((0, 1), (2, 99), (1_000_000, 2))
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
            for shuffled, goal in enumerate((0.5, 0.25) if run_bytes < 1024 else (0.85, 0.6)):
                _copies(pool, run_bytes, bool(shuffled), goal)
    _merging()
