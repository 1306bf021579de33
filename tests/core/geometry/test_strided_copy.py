"""Strided copies against dicts of addresses."""

import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pydist.core.geometry.strided_copy import boxes_of_copy, chain, strided_copy, without

SIZE = 72
SHAPES = [(72,), (8, 9), (9, 8), (6, 12), (2, 3, 12), (4, 1, 18), (3, 4, 3, 2)]


@st.composite
def views(draw):
    """Strided copies from some of the addresses below SIZE to a packed space."""
    view = torch.empty(draw(st.sampled_from(SHAPES)))
    for dim, size in enumerate(view.shape):
        begin = draw(st.integers(0, size - 1))
        end, step = draw(st.integers(begin + 1, size)), draw(st.integers(1, 3))
        if draw(st.booleans()):
            view = view[(*[slice(None)] * dim, slice(begin, end, step))]
    view = view.permute(draw(st.permutations(range(view.ndim))))
    packed = torch.empty(view.shape).stride()
    return strided_copy(
        view.storage_offset(), 5, zip(view.shape, view.stride(), packed, strict=True)
    )


def pairs(*copies):
    found = []
    for copy in copies:
        sizes, src, dst = np.array([(1, 0, 0), *copy.dims]).T
        found += [(copy.src + at @ src, copy.dst + at @ dst) for at in np.ndindex(*sizes)]
    return sorted(found)


@settings(max_examples=300)
@given(views(), views(), st.sampled_from(SHAPES))
def test_chaining_subtracting_and_boxing(first, second, shape):
    write, onward = first.reversed, dict(pairs(second))
    assert second.reads_once
    assert pairs(*chain(write, second)) == [(a, onward[b]) for a, b in pairs(write) if b in onward]
    assert pairs(*without(write, second.reversed)) == [
        p for p in pairs(write) if p[1] not in onward
    ]

    found, whole = [], np.arange(math.prod(shape)).reshape(1, *shape)
    for offset, *geometry in boxes_of_copy(first, shape, whole.ndim):
        start, sizes, strides = np.split(np.array(geometry), 3)
        found += [(whole[tuple(start + at)], offset + at @ strides) for at in np.ndindex(*sizes)]
    assert sorted(found) == pairs(first)


def test_a_column_block_is_one_box():
    assert boxes_of_copy(strided_copy(3, 7, [(8, 9, 4), (4, 1, 1)]), (8, 9), 2).tolist() == [
        [7, 0, 3, 8, 4, 4, 1]
    ]
    assert boxes_of_copy(strided_copy(18, 0, [(27, 1, 1)]), (8, 9), 2).tolist() == [
        [0, 2, 0, 3, 9, 9, 1]
    ]
