"""The comparisons that the other tests rest on can fail."""

import pytest
import torch

from tests.models import assert_same, spec, weights
from tests.mutants import MUTANTS, ROOT


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_weights_stay_distinct_in_bfloat16(dtype):
    model = spec("qwen3_moe", dtype=dtype)
    values = torch.cat([tensor.flatten() for tensor in weights(model).values()]).bfloat16()
    assert len(values.unique()) == model.numel
    assert (values.isfinite() & (values != 0)).all()


@pytest.mark.parametrize(
    "other",
    [{"w": torch.zeros(2).double()}, {"w": -torch.zeros(2)}, {"w": torch.zeros(1, 2)}, {}],
    ids=["dtype", "bits", "shape", "names"],
)
def test_assert_same_notices(other):
    with pytest.raises(AssertionError):
        assert_same({"w": torch.zeros(2)}, other)


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_each_mutant_still_applies(mutant):
    assert (ROOT / mutant.file).read_text().count(mutant.right) == 1
