"""Generators, state dicts, buffers and other libraries' loaders are resumed, or refused."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import pydist
from pydist import PydistError, RankError, load_state, save_state
from pydist.core.job.sampling import stream_sources
from tests import ranks
from tests.checkpoint.state.small_runs import learn, small
from tests.checkpoint.state.trainers import DENSE, sharded
from tests.models import assert_same, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
REFUSED = (PydistError, RankError)


def seed_all(seed):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


def draws():
    return torch.rand(()).item(), np.random.randn(), random.gauss()


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_a_save_draws_nothing_and_only_a_resume_restores_the_generators(tmp_path):
    model = transformers_model(DENSE)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    seed_all(0)
    _, wanted = draws(), draws()
    seed_all(0)
    draws()
    save_state(tmp_path, state, background=True).wait()
    assert draws() == wanted

    seed_all(1)
    untouched = draws()
    for entries, options, drawn in [
        (state, {}, wanted),
        (state, {"generators": False}, untouched),
        ({"model": model}, {"skip": "optimizer"}, untouched),
        ({"model": model}, {"skip": "optimizer", "generators": True}, wanted),
    ]:
        seed_all(1)
        load_state(tmp_path, entries, **options)
        assert draws() == drawn


DIGESTS = st.lists(st.sampled_from("abcd"), min_size=1, max_size=5)


@given(DIGESTS, DIGESTS)
def test_ranks_share_a_stream_only_if_they_did_or_are_seeded_to(saved, live):
    streams = [(saved[rank], branch) for rank, branch in stream_sources(saved, live)]
    assert streams[0] == (saved[0], None)
    for a, b in itertools.combinations(range(len(live)), 2):
        shared_before = len(set(saved)) == 1 < len(saved) or (
            len(saved) == len(live) and saved[a] == saved[b]
        )
        assert streams[a] != streams[b] or shared_before or live[a] == live[b]


def loader_of(rank, size, **options):
    sampler = DistributedSampler(range(48), size, rank)
    return StatefulDataLoader(range(48), batch_size=2, sampler=sampler, **options)


def with_norm(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6))


def scheduled(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def on_two_ranks(rank, folder):
    state = scheduled(with_norm(0))
    state["model"](torch.randn(4, 5) + rank)
    state["optimizer"].step()
    state["scheduler"].step()
    state["data"] = loader_of(rank, 2)
    state["whole"] = StatefulDataLoader(range(48), batch_size=4)
    batches = iter(state["data"])
    assert len([*itertools.islice(batches, 4), *itertools.islice(state["whole"], 2)]) == 6
    # Dropout has a stream on each rank, while all shuffle alike.
    seed_all(rank)
    random.seed(7)
    save_state(folder, state)
    wanted = [(batch.tolist(), draws()) for batch in batches]

    resumed = scheduled(with_norm(1)) | {"data": loader_of(rank, 2)}
    load_state(folder, resumed, skip="whole")
    assert [(batch.tolist(), draws()) for batch in resumed["data"]] == wanted
    assert_same(resumed["model"].state_dict(), state["model"].state_dict())
    load_state(folder, {"model": (alone := with_norm(2))}, skip="*")
    assert_same(alone.state_dict(), state["model"].state_dict())
    return wanted[0][1], state["model"][1].running_mean.tolist()


def on_four_ranks(rank, folder, before):
    state = scheduled(with_norm(1))
    state |= {"data": loader_of(rank, 4), "whole": StatefulDataLoader(range(48), batch_size=4)}
    with pytest.raises(REFUSED, match='data holds each rank.s place.*pydist.loader.*skip="data"'):
        load_state(folder, state)
    assert_same(state["model"].state_dict(), with_norm(1).state_dict())

    seed_all(3)
    load_state(folder, state, skip="data")
    of_torch, of_numpy, of_python = zip(*(drawn := everyones(draws())), strict=True)
    assert drawn[:2] == [first_draws for first_draws, _ in before]
    assert [len(set(x)) for x in (of_torch, of_numpy, of_python)] == [4, 4, 1]
    assert next(iter(state["whole"])).tolist() == [8, 9, 10, 11]
    assert state["scheduler"].get_last_lr() == [0.05]
    assert state["model"][1].running_mean.tolist() == before[0][1]

    # Ranks that the script seeds alike, as for tensor parallelism, stay alike.
    seed_all(rank // 2)
    load_state(folder, state, skip="data")
    assert [value for value, _, _ in everyones(draws())] == [of_torch[x // 2] for x in range(4)]


def test_what_each_rank_has_of_its_own_from_two_ranks_to_four(tmp_path):
    ranks.run(4, on_four_ranks, tmp_path, ranks.run(2, on_two_ranks, tmp_path))


@pytest.mark.parametrize("steps", [0, 2, 4, 6])
def test_pydists_loader_of_torchdatas_class_keeps_its_epoch(steps, tmp_path):
    def made():
        return pydist.loader(range(8), shuffle=True, batch_size=2, klass=StatefulDataLoader)

    def forever(loader):
        while True:
            yield from (batch.tolist() for batch in loader)

    first, second = made(), made()
    batches = forever(first)
    assert len(list(itertools.islice(batches, steps))) == steps
    save_state(tmp_path, {"data": first})
    load_state(tmp_path, {"data": second})
    assert list(itertools.islice(forever(second), 7)) == list(itertools.islice(batches, 7))


def test_every_state_dict_is_filled_in_place(tmp_path):
    def entries(models):
        model, ema, nested, listed = (each.state_dict() for each in models)
        return {"model": model, "ema": ema, "more": {"a": nested, "b": [listed], "decay": 0.5}}

    saved, live = ([with_norm(seed + at) for at in range(4)] for seed in (0, 4))
    save_state(tmp_path, entries(saved))
    state = entries(live)
    state["more"]["decay"] = 0
    assert_same(dict(load_state(tmp_path, state)["ema"]), saved[1].state_dict())
    assert state["more"]["decay"] == 0.5
    for ours, theirs in zip(live, saved, strict=True):
        assert_same(ours.state_dict(), theirs.state_dict())

    load_state(tmp_path, {"model": with_norm(8), "ema": (module := with_norm(9))})
    assert_same(module.state_dict(), saved[1].state_dict())
    for other, message in [
        (small(0), "ema has 2.weight, 2.bias, which was not saved"),
        (with_norm(0)[:1], "ema has no place for the saved 1.weight"),
        (nn.Sequential(nn.Linear(5, 1), nn.BatchNorm1d(1)), r"ema.0.weight has shape \(1, 5\)"),
    ]:
        with pytest.raises(PydistError, match=message):
            load_state(tmp_path, {"model": (model := with_norm(8)), "ema": other.state_dict()})
        assert_same(model.state_dict(), with_norm(8).state_dict())


@ranks.on_ranks(2)
def test_state_dicts_cross_layouts_and_stand_for_their_owners(rank, tmp_path):
    forms = [
        lambda model: sharded(model).state_dict(),
        lambda model: model.state_dict(),
        lambda model: sharded(model),
    ]
    for number, (save_as, load_as) in enumerate(itertools.product(forms, repeat=2)):
        save_state(tmp_path / str(number), {"ema": save_as(small(0))})
        load_state(tmp_path / str(number), {"ema": load_as(model := small(1))})
        found = {
            x: getattr(its, "full_tensor", its.clone)() for x, its in model.state_dict().items()
        }
        assert_same(found, small(0).state_dict())

    def made(steps):
        model = sharded(small(steps))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 + steps)
        learn(model, optimizer, range(steps))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1 + steps)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def as_dicts(state):
        return {name: entry.state_dict() for name, entry in state.items()}

    first, second = made(2), made(0)
    save_state(tmp_path / "run", as_dicts(first))
    for name, owner in [("optimizer", "an optimizer"), ("scheduler", "a scheduler")]:
        with pytest.raises(REFUSED, match=f"{name} is the state_dict.. of {owner}.*object itself"):
            load_state(tmp_path / "run", second | {name: second[name].state_dict()})
    load_state(tmp_path / "run", second)
    torch.testing.assert_close(as_dicts(second), as_dicts(first), rtol=0, atol=0)

    # DCP's form names the parameters, and has its moments from the start.
    named, other = (get_optimizer_state_dict(x["model"], x["optimizer"]) for x in (first, made(0)))
    save_state(tmp_path / "named", {"optimizer": named})
    load_state(tmp_path / "named", {"optimizer": other})
    assert other["param_groups"] == named["param_groups"]
    torch.testing.assert_close(other["state"], named["state"], rtol=0, atol=0)


class Worst:
    def __init__(self, **losses):
        self.losses = defaultdict(lambda: 9, losses)

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def test_a_default_factory_comes_from_its_owner_or_is_refused(tmp_path):
    with pytest.raises(PydistError, match="losses has a default_factory.*save it as a dict"):
        save_state(tmp_path, {"losses": Worst().losses})
    save_state(tmp_path, {"worst": Worst(a=1)})
    load_state(tmp_path, {"worst": (worst := Worst())})
    assert (worst.losses["a"], worst.losses["b"]) == (1, 9)


class Extra(nn.Linear):
    def get_extra_state(self):
        return {"seen": 1}

    def set_extra_state(self, state):
        pass


def test_extra_state_that_only_one_side_has_is_refused(tmp_path):
    for saved, live, message in [
        (Extra, nn.Linear, "no place for"),
        (nn.Linear, Extra, "not saved"),
    ]:
        save_state(folder := tmp_path / saved.__name__, {"model": (first := saved(2, 2))})
        with pytest.raises(PydistError, match=f"{message}.*skip="):
            load_state(folder, {"model": live(2, 2)})
        load_state(folder, {"model": (second := live(2, 2))}, skip="*_extra_state")
        assert second.weight.equal(first.weight)


def test_saved_layers_that_the_model_lacks_are_refused(tmp_path):
    save_state(tmp_path, {"critic": small(0)})
    with pytest.raises(PydistError, match="2.bias, 2.weight.*skip="):
        load_state(tmp_path, {"critic": small(1)[:1]})
    load_state(tmp_path, {"critic": (first := small(1)[:1])}, skip="critic.2.*")
    assert_same(first.state_dict(), small(0)[:1].state_dict())


@pytest.mark.slow
def test_a_model_that_computes_another_function_is_refused(tmp_path):
    import peft

    def plain(**changes):
        return transformers_model(DENSE | changes)

    def adapted(alpha=8, **changes):
        options = peft.LoraConfig(target_modules=["q_proj"], r=2, lora_alpha=alpha)
        return peft.get_peft_model(plain(**changes), options)

    def wrapped(**changes):
        return torch.optim.swa_utils.AveragedModel(plain(**changes))

    for make, name in itertools.product((plain, wrapped, adapted), ("model", "critic")):
        save_state(folder := tmp_path / f"{make.__name__} {name}", {name: make(rope_theta=1e6)})
        with pytest.raises(PydistError, match="rope_theta is 10000.0 .*allow_different"):
            load_state(folder, {name: make(rope_theta=1e4)})
        load_state(folder, {name: make(rope_theta=1e4)}, allow_different="rope_theta")
        load_state(folder, {name: make(rope_theta=1e6, attention_dropout=0.5, use_cache=False)})
    with pytest.raises(PydistError, match="lora_alpha is 16 for the state's critic and 8"):
        load_state(folder, {name: adapted(16, rope_theta=1e6)})
    load_state(folder, {name: adapted(16, rope_theta=1e6)}, allow_different="lora_alpha")


@pytest.mark.slow
def test_a_prompt_resumes_and_leaves_no_model_that_lacks_it(tmp_path):
    import peft

    options = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    first, second = (
        peft.get_peft_model(transformers_model(DENSE, seed=x), options) for x in (0, 1)
    )
    for _ in range(2):
        save_state(tmp_path, {"model": first})
    assert not list(tmp_path.glob("*.safetensors"))
    load_state(tmp_path, {"model": second})
    assert_same(second.state_dict(), first.state_dict())
