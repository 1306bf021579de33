"""The CUDA kernels beside a device-to-device copy, slices with `cat`, and a strided `copy_`."""

import os

import torch

import pydist
from benchmarks.intervals import indices, irregular
from benchmarks.measure import check, in_ms, medians, report

PACKED_BYTES = 1 << 30
_MOST_SLICES = 200_000


def _case(device: torch.device, packed_bytes: int, run_bytes: int, shuffled: bool) -> None:
    pairs = irregular(run_bytes, packed_bytes, shuffled=shuffled)
    index, table = indices(pairs).to(device), pydist.IntervalTable(pairs, device=device)
    size = max(int(pairs.max()), 2 * len(index))
    flat = torch.randint(1, 2**15, (size,), dtype=torch.int16, device=device)
    packed, plain, back = torch.zeros_like(flat[: len(index)]), flat[: len(index)].clone(), 0 * flat
    run = min(run_bytes // 2, len(index))
    rows, listed = len(index) // run, pairs.tolist()
    contenders = {
        "device copy": lambda: plain.copy_(flat[: len(plain)]),
        "slice": lambda: pydist.slice_intervals(flat, table, out=packed),
        "set": lambda: pydist.set_intervals(packed, back, table),
        "strided copy_": lambda: (
            plain[: rows * run].view(rows, run).copy_(flat.as_strided((rows, run), (2 * run, 1)))
        ),
    }
    if len(listed) <= _MOST_SLICES:
        contenders["cat"] = lambda: torch.cat([flat[a:b] for a, b in listed], out=plain)
    times = medians(contenders, repeats=9, fence=pydist.synchronize)
    check(packed.equal(flat[index]) and back[index].equal(packed), "intervals")
    for name in ("slice", "set"):
        label = (
            f"{name}, {run_bytes} B {'shuffled' if shuffled else 'sorted'}: share of a device copy"
        )
        report(label, times["device copy"] / times[name], least=0.6 if run_bytes < 1024 else 0.9)
    print(f"    {in_ms(times)}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs a CUDA device")
    os.environ["PYDIST_REQUIRE_KERNELS"] = "1"
    print(torch.cuda.get_device_name())
    for run_bytes in (128, 1024, 8192, 1 << 20, PACKED_BYTES):
        for shuffled in (False, True):
            _case(torch.device("cuda"), PACKED_BYTES, run_bytes, shuffled)
