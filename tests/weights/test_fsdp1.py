"""FSDP1's flat shards are read and written in place, and equal what FSDP1 itself gathers."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import pydist
from pydist import PydistError
from tests import entries
from tests.entries import assert_refused, assert_taken
from tests.flat_trainers import (
    DENSE,
    SPARSE,
    TOKENS,
    Fsdp1,
    Unit,
    assert_a_load_is_a_fresh_start,
    assert_adapters_are_sent,
    assert_every_entry_reads,
)
from tests.models import assert_same, transformers_model
from tests.ranks import on_ranks

Strategy = fsdp.ShardingStrategy
MIXED = fsdp.MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)


def check(folder, values, **options):
    make = partial(Fsdp1, **options)
    assert_every_entry_reads(make(transformers_model(values)), folder / "read")
    assert_a_load_is_a_fresh_start(make, values, folder / "load")


@on_ranks(3)
def test_every_entry(rank, tmp_path):
    check(tmp_path / "flat", SPARSE, mixed_precision=MIXED)
    check(tmp_path / "original", DENSE, use_orig_params=True)


def by_leaf(module, recurse, **_):
    """verl's policy for LoRA: each factor is a unit of its own, and so is each layer."""
    is_leaf = not any(module.children()) and any(x.requires_grad for x in module.parameters())
    return recurse or is_leaf or "DecoderLayer" in type(module).__name__


class Untrained(Fsdp1):
    """peft's LoRA on experts has no backward pass under FSDP1, so a step only scales it."""

    def step(self, tokens):
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.data *= 1.5


@on_ranks(3)
def test_adapters(rank, tmp_path):
    by_factor = partial(Fsdp1, auto_wrap_policy=by_leaf)
    assert_adapters_are_sent(by_factor, DENSE, tmp_path / "dense", use_rslora=True)
    original = partial(Fsdp1, use_orig_params=True)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    options = {"target_modules": ["o_proj", "embed_tokens"], "target_parameters": experts}
    untrained = partial(Untrained, use_orig_params=True)
    assert_adapters_are_sent(untrained, SPARSE, tmp_path / "experts", **options)
    assert_adapters_are_sent(original, DENSE, tmp_path / "dora", use_dora=True)


@pytest.mark.wide
@on_ranks(4, seconds=280)
def test_other_settings(rank, tmp_path):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    # Pinning needs an accelerator. Its copy is what matters here.
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    settings = {
        "hybrid": {"sharding_strategy": Strategy.HYBRID_SHARD, "device_mesh": mesh},
        "zero-2": {"sharding_strategy": Strategy.SHARD_GRAD_OP, "use_orig_params": True},
        "unsharded": {"sharding_strategy": Strategy.NO_SHARD, "mixed_precision": MIXED},
        "offloaded": {"cpu_offload": fsdp.CPUOffload(offload_params=True)},
        "one unit": {"auto_wrap_policy": None, "use_orig_params": True},
    }
    for number, (name, options) in enumerate(settings.items()):
        check(tmp_path / name, (DENSE, SPARSE)[number % 2], **options)


@on_ranks(2)
def test_what_may_be_stale_is_followed_or_refused(rank, tmp_path):
    trainer = Fsdp1(transformers_model(DENSE), use_orig_params=True)
    module = trainer.model
    assert_refused(tmp_path / "bad", "flat shard of FSDP1", module.module)
    assert_refused(tmp_path / "bad", "flat shard of FSDP1", dict(module.named_parameters()))
    layout = pydist.layout_of(module)
    swapped = layout.with_ranks([1, 0])
    assert_refused(tmp_path / "bad", "is the range .* layout says", module, layout=swapped)
    with Unit.summon_full_params(module):
        assert_refused(tmp_path / "bad", "outside summon_full_params", module, layout=layout)
    early = pydist.layout_of(trainer.pattern)
    with pytest.raises(PydistError, match="after it has been sharded"):
        pydist.save_checkpoint(tmp_path / "bad", early, module)

    # FSDP1 would copy a parameter's new storage into its shard only at the next forward pass.
    for parameter in module.parameters():
        parameter.data = parameter.data * 2
    doubled = {name: 2 * tensor for name, tensor in trainer.pattern.state_dict().items()}
    assert_taken(tmp_path / "doubled", module, doubled, [entries.checkpoint])

    # A forward pass with no backward pass leaves the modules with views of the gathered copy.
    options = {"use_orig_params": True, "sharding_strategy": Strategy.SHARD_GRAD_OP}
    other = Fsdp1(transformers_model(DENSE, seed=3), **options)
    other.model(input_ids=TOKENS)
    pydist.load_checkpoint(tmp_path / "doubled" / "checkpoint", layout, into=other.model)
    assert other.logits().equal(trainer.logits())

    # Mixed precision casts buffers at the first pass, and the layout stays as it was.
    def with_buffer(value):
        linear = nn.Linear(4, 3)
        linear.register_buffer("scale", torch.full((3,), value))
        return Unit(linear, device_id=torch.device("cpu"), mixed_precision=MIXED)

    source, destination = with_buffer(2.0), with_buffer(3.0)
    with pydist.Resharder(
        pydist.plan_reshard(*map(pydist.layout_of, (source, destination)))
    ) as sync:
        for each in (source, destination):
            each(torch.ones(4))
        sync.run(source, destination)
    assert destination.module.scale.tolist() == [2.0] * 3
    assert_same(destination.state_dict(), source.state_dict())
