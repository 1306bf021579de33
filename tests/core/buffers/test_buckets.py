import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist import PydistError, build_param_spec, merge_intervals
from tests.models import REFERENCE

RECORDED = json.loads((REFERENCE / "buckets.json").read_text())
OPTIONS = ("dp_size", "bucket_size", "own_bucket", "tied", "param_align", "bucket_align")
pairs = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)).map(lambda p: (p[0], sum(p))))


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_recorded_buffers(case):
    spec = build_param_spec(case["shapes"], **{key: case[key] for key in OPTIONS if key in case})
    assert {n: [p.start_idx, p.end_idx] for n, p in spec.params.items()} == case["spans"]
    assert spec.numel == case["numel"]
    if "buckets" in case:
        assert [[b.start_idx, b.end_idx] for b in spec.buckets] == case["buckets"]
    for portion in case.get("portions", []):
        cut = {key: portion[key] for key in ("portion_size", "portion_rank")}
        cut["split_dims"] = case["split_dims"]
        intervals = pydist.param_intervals_from_keys(spec, case["shapes"], **cut)
        assert (intervals.dtype, intervals.tolist()) == (np.int64, portion["intervals"])
        assert pydist.param_size_from_keys(spec, case["shapes"], **cut) == portion["size"]


def test_a_bucket_is_padded_before_a_parameter_with_its_own():
    spec = build_param_spec(
        {"a": [3], "b": [5], "c": [1]}, dp_size=4, own_bucket=["b"], param_align=3
    )
    assert [(b.start_idx, b.end_idx) for b in spec.buckets] == [(0, 4), (4, 12), (12, 16)]
    assert spec.params["b"].start_idx == 6
    assert [spec.buckets[1].share(rank) for rank in (0, 3)] == [(4, 6), (10, 12)]
    assert pydist.BufferSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_a_portion_is_a_chunk(dim):
    spec = build_param_spec({"w": (4, 6, 2), "before": (5,)})
    got = pydist.param_intervals_from_keys(
        spec, ["w"], split_dims={"w": dim}, portion_size=2, portion_rank=1
    )
    wanted = torch.arange(5, 53).view(4, 6, 2).chunk(2, dim)[1].flatten().tolist()
    assert [i for begin, end in got for i in range(begin, end)] == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_size": 0}, "dp_size"),
        ({"bucket_size": 1.5}, "bucket_size"),
        ({"own_bucket": ["x"]}, "own_bucket names x"),
        ({"own_bucket": "a"}, "list of names"),
        ({"tied": {"b": "a"}}, "cannot be tied"),
        ({"tied": {"c": "x"}}, "not among"),
        ({"tied": {"a": "b", "b": "a"}}, "cycle"),
    ],
)
def test_bad_buffers(options, message):
    with pytest.raises(PydistError, match=message):
        build_param_spec({"a": (2, 3), "b": (3,)}, **options)


@pytest.mark.parametrize(
    ("split_dims", "rank", "message"),
    [
        ({}, 0, "lacks a"),
        ({"a": 2}, 0, "no dim 2"),
        ({"a": 1}, 0, "cannot divide"),
        ({"a": 0}, 2, "portion_rank"),
    ],
)
def test_bad_portions(split_dims, rank, message):
    spec = build_param_spec({"a": (2, 3)})
    with pytest.raises(PydistError, match=message):
        pydist.param_size_from_keys(
            spec, ["a"], split_dims=split_dims, portion_size=2, portion_rank=rank
        )


def test_a_span_must_fit_its_shape():
    with pytest.raises(ValueError, match="has 5 elements"):
        pydist.ContiguousParamSpec(start_idx=1, end_idx=6, shape=(2, 3))


@given(pairs, st.sampled_from([list, np.array, torch.tensor, np.asfortranarray]))
def test_merging(intervals, convert):
    merged = []
    for begin, end in intervals:
        if begin < end:
            merged.append([merged.pop()[0] if merged and merged[-1][1] == begin else begin, end])
    got = merge_intervals(convert(intervals))
    assert (got.shape, got.tolist()) == ((len(merged), 2), merged)
    covered = sorted(i for begin, end in intervals for i in range(begin, end))
    is_one_range = all(b == a + 1 for a, b in itertools.pairwise(covered))
    assert pydist.are_intervals_contiguous(convert(intervals)) == is_one_range


@pytest.mark.parametrize(
    "intervals",
    [
        [(3, 1)],
        [(-1, 2)],
        [(0.0, 2.0)],
        [(0, 1, 2)],
        [(0, 1), (2,)],
        [(0, 2**63)],
        [(0, 2**70)],
        "ab",
        None,
    ],
)
def test_bad_intervals(intervals):
    with pytest.raises(PydistError, match="interval"):
        merge_intervals(intervals)


@given(st.lists(st.integers(0, 30) | st.sampled_from([0.25, 1.5]), max_size=8), st.integers(1, 5))
def test_partition_is_the_best_possible(weights, parts):
    def largest(bounds):
        return max(sum(weights[a:b]) for a, b in itertools.pairwise(bounds))

    bounds = pydist.partition_balanced(weights, parts)
    every = itertools.combinations_with_replacement(range(len(weights) + 1), parts - 1)
    assert (len(bounds), bounds[0], bounds[-1]) == (parts + 1, 0, len(weights))
    assert largest(bounds) == min(largest((0, *cuts, len(weights))) for cuts in every)
    assert len(set(bounds)) == min(parts, len(weights)) + 1


@pytest.mark.parametrize(("weights", "parts"), [([1], 0), ([-1], 1), ([float("nan")], 1)])
def test_bad_partitions(weights, parts):
    with pytest.raises(PydistError):
        pydist.partition_balanced(weights, parts)
