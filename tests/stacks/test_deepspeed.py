"""DeepSpeed's real ZeRO on CPU ranks, with its own gather as the oracle."""

from functools import partial

import pytest

import pydist
from tests.entries import assert_refused, assert_taken
from tests.flat_trainers import (
    DENSE,
    SPARSE,
    Zero,
    assert_a_load_is_a_fresh_start,
    assert_adapters_are_sent,
    assert_every_entry_reads,
)
from tests.models import assert_same, transformers_model
from tests.ranks import on_ranks
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif("deepspeed" not in STACKS, reason="not asked for"),
]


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
