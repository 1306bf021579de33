import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pydist import IntervalTable, PydistError, merge_intervals, set_intervals, slice_intervals
from tests.copy.helpers import DTYPES, disjoint, noise, round_trip

SHAPINGS = [lambda t: t[:60], lambda t: t[1::2], lambda t: t[:60].view(3, 4, 5).permute(2, 0, 1)]


@given(
    st.sampled_from(DTYPES),
    st.integers(0, 9),
    st.integers(0, 999),
    st.sampled_from(SHAPINGS),
    st.sampled_from([np.ndarray.tolist, torch.tensor, IntervalTable]),
)
def test_any_dtype_strides_and_form(dtype, count, seed, shaping, convert):
    round_trip(
        shaping(noise(120, dtype)), shaping(noise(120, dtype)), disjoint(60, count, seed), convert
    )


@pytest.mark.parametrize("count", [1, 40, 50_000])
def test_copies_large_enough_for_threads(count):
    numel = 12_000_001
    round_trip(
        noise(numel, torch.bfloat16), noise(numel, torch.bfloat16), disjoint(numel, count, 3)
    )


def test_offsets_beyond_32_bits():
    big, edge = torch.empty(2**31 + 64, dtype=torch.uint8), 2**31
    intervals = [(edge + 60, edge + 64), (edge - 2, edge + 2)]
    set_intervals(torch.arange(1, 9, dtype=torch.uint8), big, intervals)
    assert big[-4:].tolist() + big[edge - 2 : edge + 2].tolist() == [*range(1, 9)]
    assert slice_intervals(big, intervals).tolist() == [*range(1, 9)]


@pytest.mark.parametrize(
    ("src", "intervals", "message"),
    [
        (torch.ones(4), [(0, 2), (-2, 0)], "negative"),
        (torch.ones(2), [(0, 2), (5, 3)], "reversed"),
        (torch.ones(4), [(0, 2), (9, 11)], "out of range"),
        (torch.ones(2), [(0, 2), (11, 11)], "out of range"),
        (torch.ones(6), [(4, 7), (0, 1), (3, 5)], "element 4 is written twice"),
        (torch.ones(3), [(0, 2)], "wrong size"),
        (torch.ones(2, dtype=torch.int32), [(0, 2)], "dtype"),
        (torch.ones(2, device="meta"), [(0, 2)], "meta"),
        (torch.ones(2).to_sparse(), [(0, 2)], "dense"),
        ([1.0, 1.0], [(0, 2)], "must be a tensor"),
    ],
)
def test_bad_input_leaves_the_destination_alone(src, intervals, message):
    dst = torch.arange(10.0)
    with pytest.raises(PydistError, match=message):
        set_intervals(src, dst, intervals)
    assert (dst.tolist(), dst._version) == ([*range(10)], 0)


def test_memory_that_overlaps_or_is_gone():
    data = torch.arange(12.0)
    with pytest.raises(PydistError, match="overlap in memory"):
        slice_intervals(data, [(0, 4)], out=data[2:6])
    with pytest.raises(PydistError, match="overlaps itself"):
        set_intervals(data[:2], torch.zeros(1).expand(5), [(0, 2)])
    slice_intervals(data[::2], [(3, 6), (0, 3)], out=data[1::2])
    assert data.tolist() == [0, 6, 2, 8, 4, 10, 6, 0, 8, 2, 10, 4]
    data.untyped_storage().resize_(0)
    with pytest.raises(PydistError, match="freed"):
        slice_intervals(data, [(0, 4)])


def test_autograd_notices_a_write():
    weight = torch.nn.Parameter(torch.ones(4))
    loss = (weight * weight).sum()
    set_intervals(torch.zeros(2), weight, [(0, 2)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_table_stands_for_its_intervals():
    table = IntervalTable([(4, 6), (6, 9), (2, 2), (0, 5)])
    assert (table.numel, merge_intervals(table).tolist()) == (10, [[4, 9], [0, 5]])
    assert slice_intervals(torch.arange(9), table).tolist() == [4, 5, 6, 7, 8, 0, 1, 2, 3, 4]


def test_threads_share_a_strided_copy_in_the_middle_of_its_runs():
    src, threads = noise(6001 * 1500, torch.int32).view(6001, 1500)[:, 1:], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert slice_intervals(src, [(0, src.numel())]).equal(src.flatten())
    finally:
        torch.set_num_threads(threads)
