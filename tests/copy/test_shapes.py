"""The two kinds of copy that are more than runs a pitch apart: transposes, and series."""

from unittest import mock

import pytest
import torch

import pydist
from pydist.core.planning.plan import planner_of
from pydist.reshard.executor.program import Program
from tests.copy.helpers import alike, sync, transpose, transposes
from tests.models import assert_same


@transposes
def test_a_transpose_of_any_shape(rows, columns, dtypes, skew, at_source):
    transpose(rows, columns, dtypes, skew, at_source)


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
