"""The interval kernel beside a device-to-device copy, slices with `cat`, and a strided `copy_`."""

import torch
from torch import Tensor

import pydist
from benchmarks.intervals import irregular
from benchmarks.measure import check, in_ms, medians, report

PACKED_BYTES = 1 << 30
_MOST_SLICES = 20_000
_GOALS = {128: (0.5, 0.3), 1024: (0.7, 0.6), 1 << 20: (0.85, 0.8)}
"""The least share of a device copy's speed, for slice and for set, by the bytes of a run."""


def _indices(pairs: Tensor) -> Tensor:
    """The index of every element of the intervals, in order."""
    sizes = pairs[:, 1] - pairs[:, 0]
    shifts = (pairs[:, 1] - sizes.cumsum(0)).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device=pairs.device)


def _case(device: torch.device, packed_bytes: int, run_bytes: int, dtype: torch.dtype) -> None:
    # `irregular` counts 2 bytes to an element.
    pairs = irregular(
        2 * run_bytes // dtype.itemsize, 2 * packed_bytes // dtype.itemsize, shuffled=False
    )
    index = _indices(torch.from_numpy(pairs).to(device))
    table = pydist.IntervalTable(pairs, device=device)
    size = max(int(pairs.max()), 2 * len(index))
    flat = torch.randint(1, 127, (size,), dtype=dtype, device=device)
    packed = torch.zeros_like(flat[: len(index)])
    plain = flat[: len(index)].clone()
    back = torch.zeros_like(flat)
    # The strided copy moves as many bytes, in rows of one run's length with equal gaps.
    run = min(run_bytes // dtype.itemsize, len(index))
    rows = len(index) // run
    listed = pairs[: _MOST_SLICES + 1].tolist()
    contenders = {
        "device copy": lambda: plain.copy_(flat[: len(plain)]),
        "slice": lambda: pydist.slice_intervals(flat, table, out=packed),
        "set": lambda: pydist.set_intervals(packed, back, table),
        "strided copy_": lambda: (
            plain[: rows * run].view(rows, run).copy_(flat.as_strided((rows, run), (2 * run, 1)))
        ),
    }
    if len(listed) <= _MOST_SLICES:
        contenders["cat"] = lambda: torch.cat([flat[start:end] for start, end in listed], out=plain)
    times = medians(contenders, repeats=5, fence=pydist.synchronize)
    check(packed.equal(flat[index]) and back[index].equal(packed), "intervals")
    for name, goal in zip(("slice", "set"), _GOALS[run_bytes], strict=True):
        label = f"{name}, runs of {run_bytes} B, {dtype}: share of a device copy"
        report(label, times["device copy"] / times[name], least=goal)
    print(f"    {in_ms(times)}")


def compare(device: torch.device, packed_bytes: int = PACKED_BYTES) -> None:
    """Report every case, for elements of three sizes."""
    for dtype in (torch.int16, torch.uint8, torch.int32):
        for run_bytes in _GOALS:
            _case(device, packed_bytes, run_bytes, dtype)
