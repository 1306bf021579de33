"""Ranges, windows and views against plain lists, at every index of small cases."""

import itertools
import math

import numpy as np
import pytest
import torch

from pydist.core.dtypes import CODES
from pydist.core.geometry.partition import chunk
from pydist.core.geometry.views import Views, boxes_of_ranges, cut_stream, restride, row_major
from pydist.core.geometry.windows import merge_ranges, slice_ranges

SHAPES = [(5,), (2, 3), (3, 1, 2), (2, 2, 3)]
BYTE = np.array([CODES["uint8"]])


def elements(ranges):
    return [at for low, high in ranges for at in range(low, high)]


def addresses(views):
    return [
        int(offset + np.dot(index, strides))
        for offset, shape, strides in zip(views.offset, views.shape, views.strides, strict=True)
        for index in np.ndindex(*shape)
    ]


def spans(size):
    return itertools.combinations_with_replacement(range(size + 1), 2)


def test_slicing_ranges_is_a_slice_and_merging_changes_no_element():
    for ranges in itertools.product(spans(3), repeat=2):
        assert elements(merge_ranges(ranges)) == elements(ranges)
        assert all(a[1] != b[0] for a, b in itertools.pairwise(merge_ranges(ranges)))
        for begin, end in spans(7):
            assert elements(slice_ranges(ranges, begin, end)) == elements(ranges)[begin:end]


def test_chunk_is_torchs():
    for size, parts in itertools.product(range(1, 9), range(1, 6)):
        ours = [elements([chunk(size, parts, index)]) for index in range(parts)]
        assert list(filter(None, ours)) == [c.tolist() for c in torch.arange(size).chunk(parts)]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_boxes_of_a_range_are_its_elements_in_order(shape):
    whole = Views.packed(0, BYTE, 0, np.array([shape]))
    for low, high in spans(math.prod(shape)):
        boxes = boxes_of_ranges(whole.shape, np.array([low]), np.array([high]))
        assert addresses(whole.narrow(*boxes)) == list(range(low, high))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cut_stream_keeps_its_order_and_its_steps(shape):
    view = Views.of(0, BYTE, 3, np.array([shape]), [7**dim for dim in range(len(shape))])
    for begin, step in itertools.product(range(4), range(1, 8)):
        number, (parts,) = cut_stream(np.array([begin]), step, view)
        assert addresses(parts) == addresses(view)
        steps = [(begin + at) // step for at in range(math.prod(shape))]
        assert np.repeat(number, parts.numel).tolist() == steps


@pytest.mark.parametrize("shape", SHAPES)
def test_restriding_finds_the_same_elements(shape):
    strides = [10**dim for dim in range(len(shape))]
    real = [int(np.dot(index, strides)) for index in np.ndindex(*shape)]
    for (low, high), step in itertools.product(spans(len(real)), (1, 2, *row_major(shape))):
        if wanted := range(low, high, step):
            run = Views.of(0, BYTE, low, np.array([[len(wanted)]]), step)
            moved, others = restride(run, run, shape, strides)
            pairs = sorted(zip(addresses(others), addresses(moved), strict=True))
            assert pairs == [(at, real[at]) for at in wanted]
