"""A stopped and resumed run is the unbroken one: bit for bit in its layout, else to rounding."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pydist
from pydist import PydistError, RankError, load_state, save_state
from pydist.checkpoint.state.entries.optimizers import stepped_params
from pydist.checkpoint.state.entries.wrappers import unwrap
from tests import ranks
from tests.checkpoint.state.small_runs import learn, small
from tests.checkpoint.state.trainers import (
    DENSE,
    SPARSE,
    Fsdp,
    Megatron,
    in_groups,
    pretend_cuda,
    sharded,
    unbroken,
)
from tests.models import assert_same, transformers_model

DATA = torch.randint(50, (40, 6), generator=torch.Generator().manual_seed(0))


class Run:
    """With all that a script has: dropout, a schedule, a scaler, shuffled data, a frozen layer."""

    def __init__(self, seed, dropout, adapters=False):
        self.model = transformers_model(DENSE | {"attention_dropout": dropout}, seed=seed).train()
        self.model.model.layers[0].mlp.requires_grad_(False)
        if adapters:
            import peft

            options = peft.LoraConfig(target_modules=["q_proj"], r=3, lora_dropout=dropout)
            self.model = peft.get_peft_model(self.model, options)
        groups = in_groups(sharded(self.model).parameters())
        self.optimizer = torch.optim.AdamW([x for x in groups if x["params"]], 0.01, amsgrad=True)
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6], 0.5),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2, enabled=dropout > 0),
            "data": pydist.loader(
                DATA, shuffle=True, seed=seed, batch_size=6 // dist.get_world_size(), drop_last=True
            ),
        }
        self.has_noise = dropout > 0
        if dropout:
            for generator in (torch.manual_seed, random.seed, np.random.seed):
                generator(10 * seed + dist.get_rank())

    def train(self, steps):
        scaler = self.state["scaler"]
        while steps:
            for batch in self.state["data"]:
                noise = random.random() + np.random.rand() if self.has_noise else 1
                scaler.scale(noise * self.model(batch, labels=batch).loss).backward()
                scaler.step(self.optimizer)
                scaler.update()
                self.optimizer.zero_grad()
                self.state["scheduler"].step()
                if not (steps := steps - 1):
                    break

    def weights(self):
        return {name: x.full_tensor() for name, x in self.model.state_dict().items()}


@pytest.mark.parametrize("adapters", [False, True])
@ranks.on_ranks(2)
def test_in_its_own_layout_it_is_the_same_bit_for_bit(rank, adapters, tmp_path):
    (run := Run(0, 0.3, adapters)).train(9)
    wanted, scale = run.weights(), run.state["scaler"].get_scale()
    for stop in (0, 1, 4, 6):
        (run := Run(0, 0.3, adapters)).train(stop)
        started = save_state(tmp_path, run.state | {"step": stop}, background=stop == 4)
        run.train(2)
        if started:
            started.wait()
        (run := Run(1, 0.3, adapters)).train(stop % 3)
        run.train(9 - load_state(tmp_path, run.state)["step"])
        assert_same(run.weights(), wanted)
        assert run.state["scaler"].get_scale() == scale
    save_state(tmp_path, run.state | {"step": 9})
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened(DATA).logits, run.model.eval()(DATA).logits)


def stop_at(rank, folder):
    (run := Run(0, 0)).train(4)
    save_state(folder, run.state)
    (run := Run(0, 0)).train(9)
    return {name: x.numpy() for name, x in run.weights().items()}


def go_on(rank, folder, wanted):
    load_state(folder, (run := Run(1, 0)).state)
    run.train(5)
    for name, weight in run.weights().items():
        torch.testing.assert_close(weight.numpy(), wanted[name], atol=2e-4, rtol=0)


def test_at_another_size_it_is_the_same_to_rounding(tmp_path):
    wanted, _ = ranks.run(2, stop_at, tmp_path)
    ranks.run(3, go_on, tmp_path, wanted)


@ranks.on_ranks(4)
def test_a_run_moves_between_fsdp2_and_megatron_in_every_cut(rank, tmp_path):
    pretend_cuda()
    dense = DENSE | {"num_hidden_layers": 4}
    journeys = {
        "dense": (
            dense,
            [
                None,
                {"tp": 2},
                {"pp": 2, "vpp": 2},
                {"tp": 2, "pp": 2, "is_spread": False},
                {"bf16": False},
                None,
            ],
        ),
        "sparse": (
            SPARSE,
            [
                {"ep": 2},
                {"tp": 2, "ep": 2, "pp": 2},
                None,
                {"ep": 4, "bf16": False, "is_spread": False},
                {"tp": 2},
            ],
        ),
    }
    for name, (values, stops) in journeys.items():
        for step, options in enumerate(stops):
            trainer = Fsdp(values, step) if options is None else Megatron(values, step, **options)
            if step:
                assert load_state(tmp_path / name, trainer.state) == {"step": step}
            trainer.step(step)
            trainer.assert_is_unbroken(step + 1)
            model = trainer.layout.model if options else None
            save_state(tmp_path / name, trainer.state | {"step": step + 1}, model=model)
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        wanted = unbroken(trainer.layout.model, len(stops))["model.norm.weight"]
        torch.testing.assert_close(opened.model.norm.weight, wanted.to(opened.dtype))


@ranks.on_ranks(4)
def test_megatron_goes_on_bit_for_bit_with_its_padded_vocabulary(rank, tmp_path):
    pretend_cuda()
    first = Megatron(DENSE, tp=2)
    for step in range(4):
        if step == 2:
            save_state(tmp_path, first.state, layout=first.layout, background=True).wait()
        first.learn(step)
    second = Megatron(DENSE, 1, tp=2)
    load_state(tmp_path, second.state)
    for step in (2, 3):
        second.learn(step)
    assert_same(second.named, first.named)
    assert rank % 2 == 0 or first.named["embedding.word_embeddings.weight"][-1].any()

    # With one rank for the whole vocabulary, it is padded to half as many rows.
    save_state(tmp_path, second.state, layout=second.layout)
    third = Megatron(DENSE, 2)
    load_state(tmp_path, third.state)
    name = "embedding.word_embeddings.weight"
    halves = [torch.empty_like(second.named[name]) for _ in range(4)]
    dist.all_gather(halves, second.named[name].detach())
    rows = third.named[name]
    assert rows[-1].any()
    assert rows.equal(torch.cat(halves[:2])[: len(rows)])
    # The masters and moments of those rows have come along too.
    save_state(tmp_path, third.state, layout=third.layout)
    load_state(tmp_path, first.state)
    if rank % 2 == 0:
        assert first.named[name].equal(second.named[name])
    padded = [
        [(param.stepped, param.state["exp_avg"]) for param in stepped_params(parts, {})]
        for parts in (unwrap(trainer.optimizer).parts for trainer in (first, second))
    ]
    assert rank % 2 or all(
        torch.equal(torch.cat(a), torch.cat(b)) for a, b in zip(*padded, strict=True)
    )

    model = sharded(transformers_model(DENSE).bfloat16())
    narrow = {"model": model, "optimizer": torch.optim.AdamW(in_groups(model.parameters()))}
    with pytest.raises((PydistError, RankError), match='no float32 master.*skip="master_weights"'):
        load_state(tmp_path, narrow)
    load_state(tmp_path, narrow, skip="master_weights")


@ranks.on_ranks(4)
def test_weights_that_megatron_has_yet_to_gather_are_never_taken(rank, tmp_path):
    pretend_cuda()
    prompt, late = (Megatron(DENSE, tp=2, overlaps=x) for x in (False, True))
    (chunk,), layout = late.model, late.layout
    pydist.save_checkpoint(tmp_path / "untrained", layout, chunk)
    for trainer in (prompt, late):
        trainer.learn(0)
    assert not all(late.named[name].equal(x) for name, x in prompt.named.items())
    for weights in (chunk, chunk.module):
        with pytest.raises(PydistError, match="partly a step old.*start_param_sync"):
            pydist.save_checkpoint(tmp_path / "stale", layout, weights)
    chunk.start_param_sync(force_sync=True)
    pydist.save_checkpoint(tmp_path / "gathered", layout, chunk)
    assert_same(late.named, prompt.named)

    for trainer in (prompt, late):
        trainer.learn(1)
    save_state(tmp_path / "run", late.state, layout=layout)
    late.learn(7)
    load_state(tmp_path / "run", late.state)
    assert_same(late.named, prompt.named)


OPTIMIZERS = {
    **{
        name: {}
        for name in ("Adam", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
    },
    "AdamW": {"fused": True, "lr": torch.tensor(0.01)},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9, "lr": 0.001},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_torchs_optimizers_goes_on(name, tmp_path):
    (first, its), (second, theirs) = (
        (x, getattr(torch.optim, name)(x.parameters(), **OPTIMIZERS[name]))
        for x in map(small, (0, 1))
    )
    learn(first, its, range(3))
    save_state(tmp_path, {"critic": first, "optimizer": its})
    load_state(tmp_path, {"critic": second, "optimizer": theirs})
    torch.testing.assert_close(theirs.state_dict(), its.state_dict(), atol=0, rtol=0)
    for model, optimizer in ((first, its), (second, theirs)):
        learn(model, optimizer, range(3, 6))
    assert_same(second.state_dict(), first.state_dict())


@ranks.on_ranks(2)
def test_from_zero_under_ddp_to_tensor_parallelism_and_back(rank, tmp_path):
    def zero(seed):
        model = pydist.wrap_ddp(small(seed))
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)

    plan, mesh = (
        {"0": ColwiseParallel(), "2": RowwiseParallel()},
        dist.init_device_mesh("cpu", (2,)),
    )
    cut = parallelize_module(small(1), mesh, plan)
    learn(wanted := small(0), torch.optim.Adam(wanted.parameters(), 0.01), range(3))
    for step, (model, optimizer) in enumerate(
        [zero(0), (cut, torch.optim.Adam(cut.parameters())), zero(2)]
    ):
        if step:
            load_state(tmp_path, {"model": model, "optimizer": optimizer})
        learn(model, optimizer, [step])
        save_state(tmp_path, {"model": model, "optimizer": optimizer})
    torch.testing.assert_close(model.module.state_dict(), wanted.state_dict())


class Average:
    """An object whose state has DTensors."""

    def __init__(self, model, count):
        self.state = {"weights": [x.detach() * count for x in model.parameters()], "count": count}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save_own_values(rank, folder):
    own = {
        "rng": torch.Generator().manual_seed(rank),
        "loss": rank / 2,
        "box": Average(nn.ReLU(), rank),
    }
    save_state(folder, own | {"average": Average(sharded(small(0)), 2)})
    again = {
        "rng": torch.Generator(),
        "box": Average(nn.ReLU(), 9),
        "average": Average(sharded(small(1)), 1),
    }
    assert load_state(folder, again) == {"loss": rank / 2}
    assert (again["rng"].initial_seed(), again["box"].state["count"]) == (rank, rank)


def load_own_values(rank, folder):
    state = {"rng": torch.Generator().manual_seed(9), "average": Average(sharded(small(1)), 1)}
    with pytest.raises((PydistError, RankError), match='loss differed.*any_size="loss"'):
        load_state(folder, state, skip="box")
    with pytest.raises((PydistError, RankError), match="box differed between the 2 ranks"):
        load_state(folder, {"box": Average(nn.ReLU(), 0)})
    assert state["rng"].initial_seed() == 9

    assert load_state(folder, state, skip=["box", "loss"]) == {}
    assert load_state(folder, state, skip="box", any_size="loss") == {"loss": rank % 2 / 2}
    seeds = [None] * 3
    dist.all_gather_object(seeds, state["rng"].initial_seed())
    assert (seeds[:2], len({*seeds, 9})) == ([0, 1], 4)
    found = [x.full_tensor() for x in state["average"].state["weights"]]
    torch.testing.assert_close(found, [2 * x for x in small(0).parameters()])


def test_what_differs_between_ranks_is_kept_or_named(tmp_path):
    ranks.run(2, save_own_values, tmp_path)
    ranks.run(3, load_own_values, tmp_path)
