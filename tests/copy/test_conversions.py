"""Casts and blends inside the Rust copy, against torch's own."""

import pytest
import torch

import pydist
from pydist.copy.copier import convert
from pydist.core.planning.transforms import Blend
from tests.copy.helpers import PAIRS, every_kind
from tests.models import bits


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
