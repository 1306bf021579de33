"""The two kinds of copy that are more than runs a pitch apart: transposes, and series."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pydist
from pydist.core.planning.plan import planner_of
from pydist.reshard.executor.program import Program
from tests.models import assert_same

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


@transposes
def test_a_transpose_of_any_shape(rows, columns, dtypes, skew, at_source):
    transpose(rows, columns, dtypes, skew, at_source)


def alike(fill, device="cpu"):
    return {f"w{n}": (fill * (n + torch.arange(12.0))).view(3, 4).to(device) for n in range(50)}


def test_alike_tensors_are_one_transfer_however_each_lies():
    src, dst = alike(1), alike(0)
    src["w7"], dst["w30"] = src["w7"].T.contiguous().T, torch.zeros(3, 9)[:, :8:2]
    plan = sync(src, dst, verify=True)
    assert_same(dst, alike(1))
    assert planner_of(plan).work(0).flows.kept[0].views.shape.tolist() == [[50, 3, 4]]


def test_verify_names_the_member_that_is_wrong():
    src, dst = alike(1), alike(0)
    spoiling = mock.patch.object(Program, "end", side_effect=lambda _: dst["w31"][2].zero_())
    with spoiling, pytest.raises(pydist.PydistError, match="w31 on rank 0 differs from w31 on"):
        sync(src, dst, verify=True)
