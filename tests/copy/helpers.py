"""Inputs and checks that the tests of copies share, on the CPU and on a GPU."""

import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist import set_intervals, slice_intervals

DTYPES = [
    torch.bool,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float32,
    torch.int64,
    torch.complex128,
]


def noise(numel, dtype, device="cpu"):
    size = torch.empty(0, dtype=dtype).element_size()
    return (
        torch.randint(2 if dtype == torch.bool else 256, (numel * size,), dtype=torch.uint8)
        .to(device)
        .view(dtype)
    )


def bits(tensor):
    """A row of bytes for each element."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return flat.view(torch.uint8).view(len(flat), flat.element_size())


def disjoint(numel, count, seed):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.sort(rng.integers(0, numel + 1, 2 * count)).reshape(-1, 2))


def round_trip(src, dst, intervals, convert=np.asarray):
    index = torch.from_numpy(
        np.concatenate([np.arange(0), *(np.arange(*pair) for pair in intervals)])
    )
    wanted = bits(dst)
    wanted[index] = bits(src)[index]
    packed = slice_intervals(src, convert(intervals))
    assert bits(packed).equal(bits(src)[index])
    set_intervals(packed, dst, convert(intervals))
    assert bits(dst).equal(wanted)


PAIRS = list(itertools.product([torch.float16, torch.bfloat16, torch.float32], repeat=2))


def every_kind(dtype):
    """All 16-bit values. For float32, each of those ties and its two neighbours, and noise."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return codes.short().view(dtype).repeat(8)
    halves = codes.short().view(torch.float16).float().view(torch.int32)
    ties = [(codes << 16) + 0x8000, halves + 0x1000]
    noise = torch.randint(-(2**31), 2**31, (2**17,), dtype=torch.int32)
    return torch.cat([*(tie + step for tie in ties for step in (-1, 0, 1)), noise]).view(dtype)


SIDES = st.sampled_from([1, 7, 8, 16, 65, 136, 300])
CASTS = [(x, x) for x in (torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.cdouble)]
CASTS += [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)]
transposes = given(SIDES, SIDES, st.sampled_from(CASTS), st.integers(0, 1), st.booleans())


def sync(src, dst, **options):
    plan = pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(dst))
    pydist.Resharder(plan).run(src, dst, **options)
    return plan


def transpose(rows, columns, dtypes, skew, at_source, devices=("cpu", "cpu")):
    values = torch.randint(-100, 100, (2, rows, columns)).to(dtypes[0])
    sides = []
    for dtype, device, is_turned in zip(dtypes, devices, (at_source, not at_source), strict=True):
        shape = (2, columns, rows + skew) if is_turned else (2, rows, columns + skew)
        room = torch.zeros(shape, dtype=dtype, device=device)
        sides.append(room[..., skew:].mT if is_turned else room[..., skew:])
    src, dst = {"w": sides[0].copy_(values)}, {"w": sides[1]}
    if values.is_floating_point():
        sync(src, dst, blend=0.5)
        assert sides[1].cpu().equal(values.to(dtypes[1]) / 2)
    sync(src, dst, verify=True)
    assert sides[1].cpu().equal(values.to(dtypes[1]))
    assert not room[..., :skew].cpu().any()


def alike(fill, device="cpu"):
    return {f"w{n}": (fill * (n + torch.arange(12.0))).view(3, 4).to(device) for n in range(50)}
