import math

import pytest
import torch

import pydist
from pydist import ModelSpec, Resharder, TorchLayout, plan_reshard
from tests.models import assert_same
from tests.ranks import on_ranks
from tests.reshard.helpers import both_transports


def blended(new, old, weight):
    src, dst = (
        TorchLayout(model=ModelSpec.from_shapes({"w": t.shape}, dtype=t.dtype)) for t in (new, old)
    )
    Resharder(plan_reshard(src, dst), staging_bytes=200).run({"w": new}, {"w": old}, blend=weight)
    return old


@both_transports
@on_ranks(2)
def test_a_blend_rounds_once_between_plain_runs(rank, transport):
    for before, after in [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float64")]:
        shapes = {"w": (600, 500), "steps": [2]}
        model = ModelSpec.from_shapes(
            shapes, dtype=before, dtypes={"steps": "int64"}, split_dims={"w": 0}
        )
        src, dst = TorchLayout(model=model, tp=2), TorchLayout(model=model, dp=2, dtype=after)
        before, after = getattr(torch, before), getattr(torch, after)
        # Whole numbers of 12 bits, so that float32 holds a quarter of their difference exactly.
        values = torch.randint(4096, (2, 600, 500), generator=torch.Generator().manual_seed(0))
        new, old = ({"w": w.to(before), "steps": w[0, :2]} for w in values)
        target = pydist.allocate(dst, rank)
        resharder = Resharder(plan_reshard(src, dst), transport=transport)
        exact = 0.25 * new["w"].double() + 0.75 * old["w"].to(after).double()
        for _ in range(2):
            resharder.run(pydist.shard_state_dict(old, src, rank), target)
            assert_same(target, old | {"w": old["w"].to(after)})
            resharder.run(pydist.shard_state_dict(new, src, rank), target, blend=0.25)
            assert_same(target, new | {"w": exact.to(after)})


@pytest.mark.parametrize("weight", [0.25, 0.75])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_infinities_stay(dtype, weight):
    new = torch.tensor([-math.inf, 1, -math.inf, math.inf, 0.1], dtype=dtype)
    old = torch.tensor([-math.inf, -math.inf, 1, math.inf, 0.1], dtype=dtype)
    wanted = torch.tensor([-math.inf] * 3 + [math.inf, 0.1], dtype=dtype)
    assert blended(new, old, weight).equal(wanted)


def test_an_average_whose_steps_are_rounded_away_is_refused():
    new, old = {"w": torch.tensor([2.0])}, {"w": torch.ones(1, dtype=torch.bfloat16)}
    sync = Resharder(plan_reshard(pydist.layout_of(new), pydist.layout_of(old)))
    with pytest.warns(UserWarning, match="bfloat16.*a second such run will be refused"):
        sync.run(new, old, blend=0.125)
    assert old["w"] == 1.125
    with pytest.raises(pydist.PydistError, match="stop short; give the destination float32"):
        sync.run(new, old, blend=0.125)
    assert old["w"] == 1.125
    sync.run(new, old, blend=0.5)
    sync.start(new, old, blend=0.001, allow_rounding=True).wait()
    assert old["w"] == 1.5625
    assert blended(torch.tensor([2.0]).bfloat16(), torch.ones(1), 0.001) == pytest.approx(1.001)


@pytest.mark.parametrize("weight", ["x", "0.5", [0.5], -0.1, math.nan])
def test_a_weight_that_is_no_fraction(weight):
    with pytest.raises(pydist.PydistError, match="blend must be from 0 to 1"):
        blended(torch.ones(1), torch.ones(1), weight)
