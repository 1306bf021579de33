"""DeepSpeed's real ZeRO on CPU ranks, with its own gather as the oracle."""

from functools import partial

import pytest
import torch

import pydist
from tests.entries import assert_refused, assert_taken
from tests.flat_trainers import (
    DENSE,
    SPARSE,
    Fsdp1,
    Fsdp2,
    Zero,
    assert_a_load_is_a_fresh_start,
    assert_adapters_are_sent,
    assert_crosses,
    assert_every_entry_reads,
    assert_resumes,
)
from tests.models import assert_same, transformers_model
from tests.ranks import on_ranks
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("deepspeed" not in STACKS, reason="not asked for"),
]
FLOAT16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}


class Layerwise(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 0.01, momentum=0.9)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            parameter.grad *= state.get("trust", 1.0)
            state["trust"] = 1 / float(parameter.grad.norm())
        super().step()


@on_ranks(3, seconds=280)
def test_every_entry(rank, tmp_path):
    cases = {"tied": (DENSE, {}), "experts": (SPARSE, {"bf16": False})}
    for name, (values, options) in cases.items():
        make = partial(Zero, **options)
        assert_every_entry_reads(make(transformers_model(values)), tmp_path / name)
        assert_a_load_is_a_fresh_start(make, values, tmp_path / f"{name}-loaded")
    assert_a_load_is_a_fresh_start(partial(Zero, stage=2), DENSE, tmp_path / "stage-2")
    assert_adapters_are_sent(partial(Zero, bf16=False), DENSE, tmp_path / "lora")


@on_ranks(2, seconds=280)
def test_a_run_resumes_in_any_layout(rank, tmp_path):
    in_pools = partial(Zero, sub_group_size=3000)
    unbroken = assert_resumes(in_pools, SPARSE, tmp_path / "3")
    last = assert_crosses(tmp_path / "3", SPARSE, [partial(Zero, stage=2), Zero])
    assert_same(last.train(range(2, 4)).gathered(), unbroken.gathered())

    wide = partial(Zero, bf16=False)
    unbroken = assert_resumes(partial(wide, stage=2), DENSE, tmp_path / "2")
    last = assert_crosses(tmp_path / "2", DENSE, [Fsdp2, Fsdp1, wide])
    resumed = last.train(range(2, 4)).gathered()
    torch.testing.assert_close(resumed, unbroken.gathered(), atol=1e-4, rtol=0)
    with pytest.raises(pydist.PydistError, match="that deepspeed.initialize returns"):
        pydist.save_state(tmp_path / "bad", last.state | {"optimizer": last.optimizer.optimizer})

    # Its trust ratio is one number for each rank's pool.
    layerwise = partial(Zero, make_optimizer=Layerwise)
    assert_resumes(layerwise, DENSE, tmp_path / "local")
    with pytest.raises(pydist.PydistError, match="fits only the layout.*Layerwise"):
        pydist.load_state(tmp_path / "local", layerwise(transformers_model(DENSE), stage=2).state)


@pytest.mark.wide
@on_ranks(2, seconds=280)
def test_other_settings(rank, tmp_path):
    settings = {
        "offloaded": partial(Zero, offload_optimizer={"device": "cpu"}),
        "all offloaded": partial(
            Zero, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}
        ),
        "stage 1": partial(Zero, stage=1, config={"data_types": {"grad_accum_dtype": "fp32"}}),
        "float16": partial(Zero, bf16=False, config={"fp16": FLOAT16}),
    }
    for name, make in settings.items():
        assert_resumes(make, DENSE, tmp_path / name)
        assert_a_load_is_a_fresh_start(make, DENSE, tmp_path / f"{name} loaded")


@on_ranks(2, seconds=280)
def test_placeholders_and_gathered_copies(rank, tmp_path):
    module = transformers_model(DENSE)
    early = pydist.Publisher(tmp_path / "early", module)
    trainer = Zero(module, bf16=False)
    wanted = trainer.gathered()
    with pytest.raises(pydist.PydistError, match="after it has been sharded"):
        early.publish(1)
    assert_refused(tmp_path / "bad", "empty placeholder.*pass the module", module.state_dict())
    assert_taken(tmp_path / "inner", module, wanted)
    untied = {name: tensor for name, tensor in wanted.items() if name != "lm_head.weight"}
    assert_taken(tmp_path / "mapping", module.state_dict(keep_vars=True), untied)

    # Inside a gather the user may change the copies, so those are the weights.
    flat_layout = pydist.layout_of(module)
    gather = partial(trainer.deepspeed.zero.GatheredParameters, list(module.parameters()))
    with gather():
        for parameter in module.parameters():
            parameter.data *= 2
        doubled = {name: 2 * tensor for name, tensor in wanted.items()}
        assert_taken(tmp_path / "doubled", trainer.model, doubled)
        assert_refused(tmp_path / "bad", "outside GatheredParameters", module, layout=flat_layout)
    assert_same(trainer.gathered(), wanted)
    with gather():
        folder = tmp_path / "doubled" / "checkpoint"
        pydist.load_checkpoint(folder, pydist.layout_of(module), into=module)
    assert_same(trainer.gathered(), doubled)
