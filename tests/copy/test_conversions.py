"""Casts and blends inside the Rust copy, against torch's own."""

import itertools

import pytest
import torch

import pydist
from pydist.copy.copier import convert
from pydist.core.planning.transforms import Blend
from tests.models import bits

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


def synced(new, old, **options):
    src, dst = {"w": new}, {"w": old.clone()}
    sync = pydist.Resharder(pydist.plan_reshard(pydist.layout_of(src), pydist.layout_of(dst)))
    assert sync.run(src, dst, **options).staging_bytes == 0 or "verify" in options
    return dst["w"]


def assert_same_numbers(ours, theirs):
    assert ours.isnan().equal(theirs.isnan())
    assert bits(ours[~ours.isnan()]).equal(bits(theirs[~ours.isnan()]))


@pytest.mark.parametrize(("before", "after"), PAIRS)
def test_a_cast_has_torchs_bits(before, after):
    new = every_kind(before)
    for options in ({}, {"verify": True}):
        assert_same_numbers(
            synced(new, new.new_zeros(len(new), dtype=after), **options), new.to(after)
        )


@pytest.mark.filterwarnings("ignore:blend=")
@pytest.mark.parametrize("weight", [0, 0.01, 0.3, 0.5, 0.9])
@pytest.mark.parametrize(("before", "after"), PAIRS)
def test_a_blend_has_the_bits_of_the_torch_path(before, after, weight):
    new, old = every_kind(before), every_kind(after)[torch.randperm(2**19)]
    convert(Blend(weight), new, wanted := old.clone(), torch.empty(3, len(new)))
    assert_same_numbers(synced(new, old, blend=weight), wanted)
